"""What one file of Python imports, and the names that it uses without defining them. Nothing is run."""

import ast
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_CATCHES_IMPORTS = re.compile(r"\b(ImportError|ModuleNotFoundError|Exception|BaseException)\b")
_IS_MAIN = ("__name__ == '__main__'", "'__main__' == __name__")
# Such a file makes names in ways that no reading can follow.
_MAKES_NAMES = re.compile(
    rb"\b(globals|locals|vars)\(\)(\.update|\.setdefault|\[.*\]\s*=[^=])|(?<![.\w])exec\(|sys\.modules\[__name__\]"
)
_CHANGES_PATH = re.compile(
    r"sys\.path\.(insert|append|extend)\(|sys\.path(\[.*\])? \+?= |(site\.)?addsitedir\("
)
# What an expression may use, and still stand for a folder that can be guessed.
_PATH_TOOLS = frozenset(
    {"__file__", "sys", "os", "site", "str", "Path", "pathlib", "dirname", "abspath", "join"}
)
_READS_INPUT = re.compile(
    r"input\(|sys\.stdin(\.buffer)?\.read|open\((0|'/dev/stdin')[,)]|[\w.]*(load|read)\w*\(sys\.stdin[,)]"
)
_OUTSIDE_INPUT = re.compile(r"environ|getenv|argv")


@dataclass(frozen=True)
class Import:
    """One module of an import statement."""

    line: int
    module: str
    # The leading dots, and what follows "import" in a "from" statement.
    level: int
    names: tuple[str, ...]
    # Whether the code is ready for it to fail, or may well not reach it.
    is_guarded: bool


def imports(body: list[ast.stmt], is_script: bool, is_guarded: bool = False) -> Iterator[Import]:
    for node in body:
        if isinstance(node, ast.Import):
            yield from (Import(node.lineno, alias.name, 0, (), is_guarded) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = tuple(alias.name for alias in node.names)
            yield Import(node.lineno, node.module or "", node.level, names, is_guarded)
        elif hasattr(node, "body") or isinstance(node, ast.Match):
            for block, guards in _blocks(node, is_script):
                yield from imports(block, is_script, is_guarded or guards)


def _blocks(node: ast.stmt, is_script: bool) -> list[tuple[list[ast.stmt], bool]]:
    """The statement's blocks that can run, and whether it guards each."""
    if isinstance(node, ast.If):
        test = ast.unparse(node.test)
        if test in _IS_MAIN:
            return [(node.body if is_script else node.orelse, False)]
        return [(node.orelse, False)] if test.endswith("TYPE_CHECKING") else [(node.body + node.orelse, True)]
    if isinstance(node, ast.Match):
        return [(case.body, True) for case in node.cases]
    handlers: list[ast.ExceptHandler] = getattr(node, "handlers", [])
    catchers = [handler.type for handler in handlers]
    catchers += [item.context_expr for item in getattr(node, "items", [])]
    catches = any(kind is None or _CATCHES_IMPORTS.search(ast.unparse(kind)) for kind in catchers)
    return [
        ([*getattr(node, "body", []), *getattr(node, "orelse", [])], catches),
        (getattr(node, "finalbody", []), False),
        *((handler.body, True) for handler in handlers),
    ]


def cluster_classes(tree: ast.Module) -> set[str | None]:
    """The names under which the file knows ``OARNightCluster``."""
    aliases = (
        node for node in ast.walk(tree) if isinstance(node, ast.alias) and node.name == "OARNightCluster"
    )
    return {"OARNightCluster", *(alias.asname or alias.name for alias in aliases)}


def bookings(tree: ast.Module) -> list[int]:
    """The lines that call ``OARNightCluster.book``, unless they first ask whether this is a run."""
    classes = cluster_classes(tree)
    lines, pending = [], list[ast.AST](tree.body)
    while pending:
        match node := pending.pop():
            case ast.If(test) if "current_run" in ast.unparse(test):
                continue
            case ast.Call(ast.Attribute(owner, "book")) if ast.unparse(owner).rpartition(".")[2] in classes:
                lines.append(node.lineno)
        pending += ast.iter_child_nodes(node)
    return sorted(lines)


def called_name(call: ast.expr | None) -> str | None:
    call = call.value if isinstance(call, ast.Await) else call
    if not isinstance(call, ast.Call):
        return None
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def scaling_lines(tree: ast.Module) -> Iterator[int]:
    """Calls of ``scale`` or ``adapt`` on what looks like the cluster, and not on a scaler or an image."""
    classes = cluster_classes(tree)
    clusters: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign) and called_name(node.value) in classes:
            clusters.update(map(ast.unparse, node.targets))
        elif (
            isinstance(node, ast.withitem)
            and node.optional_vars
            and called_name(node.context_expr) in classes
        ):
            clusters.add(ast.unparse(node.optional_vars))
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(owner, "scale" | "adapt")):
                name = ast.unparse(owner)
                if name in clusters or name.rpartition(".")[2] == "cluster" or called_name(owner) in classes:
                    yield node.lineno


def shadows_input(tree: ast.Module) -> bool:
    """Whether the file has an ``input`` or a ``sys.stdin`` of its own."""
    for node in ast.walk(tree):
        match node:
            case ast.Name("input", ast.Store()) | ast.FunctionDef("input") | ast.alias("input"):
                return True
            case ast.Attribute(attr="stdin", ctx=ast.Store()):
                return True
    return False


def input_line(body: list[ast.stmt]) -> int | None:
    """The first that reads standard input whatever happens."""
    for statement in body:
        is_main = isinstance(statement, ast.If) and ast.unparse(statement.test) in _IS_MAIN
        if isinstance(statement, ast.If | ast.With) and (is_main or isinstance(statement, ast.With)):
            if line := input_line(statement.body):
                return line
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr | ast.For):
            head = statement.iter if isinstance(statement, ast.For) else statement
            if _reads_input(head) or (isinstance(statement, ast.For) and ast.unparse(head) == "sys.stdin"):
                return statement.lineno
    return None


def _reads_input(node: ast.AST) -> bool:
    match node:
        case ast.IfExp() | ast.BoolOp() | ast.Lambda():
            return False
        case ast.comprehension(iter=source) if ast.unparse(source) == "sys.stdin":
            return True
        case ast.Call() if _READS_INPUT.match(ast.unparse(node)):
            return True
    return any(map(_reads_input, ast.iter_child_nodes(node)))


def undefined_names(tree: ast.Module, source: bytes) -> list[tuple[int, str]]:
    """Each with the first line that uses it."""
    from pyflakes import checker, messages

    if _MAKES_NAMES.search(source):
        return []
    found: dict[str, int] = {}
    # The file's name decides only whether __path__ is known.
    complaints = checker.Checker(tree, "__init__.py", withDoctest=False).messages
    undefined = [
        each for each in complaints if isinstance(each, messages.UndefinedName | messages.UndefinedLocal)
    ]
    harmless = _unevaluated(tree) if undefined else set()
    doubted = _doubted_names(tree) if undefined else set()
    for each in sorted(undefined, key=lambda each: each.lineno):
        if (each.lineno, each.col) not in harmless and each.message_args[0] not in doubted:
            found.setdefault(each.message_args[0], each.lineno)
    return [(line, name) for name, line in found.items()]


def _doubted_names(tree: ast.Module) -> set[str]:
    """Those that the file asks about before it uses them, as ``get_ipython`` is outside a notebook."""
    names = {"get_ipython"}
    for node in ast.walk(tree):
        match node:
            case ast.Try([ast.Expr(ast.Name(id=name))]):
                names.add(name)
            case ast.Compare(
                ast.Constant(str(name)), [ast.In() | ast.NotIn()], [ast.Call(ast.Name(id=scope))]
            ):
                if scope in ("globals", "locals", "vars", "dir"):
                    names.add(name)
    return names


def _unevaluated(tree: ast.Module) -> set[tuple[int, int]]:
    """The places of the annotations that Python never evaluates."""
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    are_all_lazy = any(alias.name == "annotations" for node in futures for alias in node.names)
    annotations = (
        getattr(node, "annotation", None) or getattr(node, "returns", None) for node in ast.walk(tree)
    )
    return {
        (part.lineno, part.col_offset)
        for annotation in filter(None, annotations)
        for part in ast.walk(annotation)
        if isinstance(part, ast.Constant) or (are_all_lazy and isinstance(part, ast.Name))
    }


def added_folders(tree: ast.Module, path: str, directory: str) -> list[str] | None:
    """Every folder that the file's changes to ``sys.path`` might mean. None if there is no telling."""
    statements = [node for node in ast.walk(tree) if isinstance(node, ast.Expr | ast.Assign | ast.AugAssign)]
    pending: list[ast.AST] = [node for node in statements if _CHANGES_PATH.match(ast.unparse(node))]
    if not pending:
        return []
    assignments = [node for node in statements if isinstance(node, ast.Assign)]
    seen = set(_PATH_TOOLS)
    pieces: list[str] = []
    while pending:
        expression = pending.pop()
        if _OUTSIDE_INPUT.search(ast.unparse(expression)):
            return None
        literals = []
        for node in ast.walk(expression):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                literals.append((node.lineno, node.col_offset, node.value))
            elif isinstance(node, ast.Name) and node.id not in seen:
                seen.add(node.id)
                values = [each.value for each in assignments if node.id in map(ast.unparse, each.targets)]
                if not values:
                    return None
                pending += values
        pieces = [literal for _, _, literal in sorted(literals)] + pieces
    endings = {"", *pieces, os.sep.join(pieces), os.sep.join(["", *pieces]).lstrip(os.sep)}
    bases = [directory, *map(str, Path(path).parents), str(Path.home())]
    guesses = (os.path.join(base, os.path.expanduser(ending)) for base in bases for ending in sorted(endings))
    return [os.path.realpath(guess) for guess in guesses if os.path.isdir(guess)]
