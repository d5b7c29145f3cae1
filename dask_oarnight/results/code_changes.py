"""What a new version of the code changes that a saved result could rest on.

A key holds the arguments and the globals of its call, so it sees what the script's top-level statements do.
It knows a function only by its name, and sees nothing of the other files.
"""

import ast
import os
from collections.abc import Iterator, Mapping

from dask_oarnight.freezing.authors import has_same_content, is_marked
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.selection import CODE
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.results import stamps
from dask_oarnight.runs import files
from dask_oarnight.runs.past import Past

# Calls that change the processes in which tasks run, which no key sees.
_SET_UP = (
    "environ.pop",
    "environ.setdefault",
    "environ.update",
    "putenv",
    "sys.path.append",
    "sys.path.insert",
)
_CLIENT_SET_UP = (
    "run",
    "upload_file",
    "register_plugin",
    "register_worker_plugin",
    "register_worker_callbacks",
)


def changes(old: Snapshot, program: Program, new: Mapping[str, str], past: Past) -> list[str]:
    """In words. ``new`` gives, by live path, where each file of the new ``program`` can be read."""
    if old.is_live:
        return ["code that is not frozen"]
    script, before = old.program.script, old.copies
    if program.function:
        is_unchanged = has_same_content(str(old.program.call.function), str(program.call.function))
        found = [] if is_unchanged else [f"function {program.stem}, or what it uses"]
    else:
        found = _script_changes(old.tree + script, new[script])
    for path in sorted((before.keys() | new.keys()) - {script}):
        is_same = path in before and path in new and has_same_content(old.tree + path, new[path])
        if not is_same and not (path in new and _is_output(path, new[path], old, past)):
            found.append(os.path.relpath(path, old.program.directory))
    return found


def _is_output(path: str, copy: str, old: Snapshot, past: Past) -> bool:
    """A file like ``results.json``, which is frozen only because it looks like settings."""
    attempt = past.attempt_at(stamps.dates(copy).modified)
    if path.endswith(CODE) or not attempt:
        return False
    return path not in old.copies or is_marked(old.run.writes(attempt), path)


def _script_changes(old: str, new: str) -> list[str]:
    try:
        before, after = (_what_counts(ast.parse(files.read_bytes(path))) for path in (old, new))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ["the script"]
    return [label for label in before | after if before.get(label) != after.get(label)]


def _what_counts(script: ast.Module) -> dict[str, list[str]]:
    """By label, the code of the statements that keys do not see through. Comments and layout are left out."""
    parts: dict[str, list[str]] = {}
    plain = []
    for statement in _top_level(script):
        if label := _label(statement):
            parts.setdefault(label, []).append(ast.dump(statement))
        else:
            plain.append(statement)
    parts["the set-up of the workers or of the environment"] = list(
        map(ast.dump, _set_up(plain, _clients(script)))
    )
    return parts


def _top_level(node: ast.AST) -> Iterator[ast.stmt]:
    """Also from within ``if``, ``with`` and the like."""
    for child in ast.iter_child_nodes(node):
        is_block = hasattr(child, "body") or isinstance(child, ast.Match)
        if isinstance(child, ast.stmt) and (_label(child) or not is_block):
            yield child
        elif not isinstance(child, ast.expr):
            yield from _top_level(child)


def _label(statement: ast.stmt) -> str | None:
    match statement:
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
            return f"function {name}"
        case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
            return f"function {name}"
        case ast.ClassDef(name=name):
            return f"class {name}"
        case ast.Import() | ast.ImportFrom():
            return "the imports"
    return None


def _clients(script: ast.Module) -> set[str]:
    """The variables that may hold Dask's client."""
    names = {"client"}
    for node in ast.walk(script):
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=maker))
                | ast.withitem(optional_vars=ast.Name(id=name), context_expr=ast.Call(func=maker))
            ) if ast.unparse(maker).lower().endswith("client"):
                names.add(name)
    return names


def _set_up(statements: list[ast.stmt], clients: set[str]) -> list[ast.stmt]:
    """Those that change a process, and those that assign the variables which they use."""
    chosen = {statement for statement in statements if _changes_a_process(statement, clients)}
    while chosen:
        used = {name for statement in chosen for name in _names(statement, ast.Load)}
        more = {statement for statement in statements if used & _names(statement, ast.Store)}
        if more <= chosen:
            break
        chosen |= more
    return [statement for statement in statements if statement in chosen]


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {
        node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)
    }


def _changes_a_process(statement: ast.stmt, clients: set[str]) -> bool:
    for node in ast.walk(statement):
        match node:
            case ast.Call(func=ast.Attribute(ast.Name(id=owner), method)) if owner in clients:
                if method in _CLIENT_SET_UP:
                    return True
            case ast.Call(func=called) if ast.unparse(called).endswith(_SET_UP):
                return True
            case ast.Subscript(mapping, ctx=ast.Store() | ast.Del()) if ast.unparse(mapping).endswith(
                "environ"
            ):
                return True
    return False
