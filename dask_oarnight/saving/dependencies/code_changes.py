"""What a new version of the code changes that a saved result could rest on.

What the script's top level does reaches a task through its key or its dependencies. But a key knows a function
only by its name, and sees nothing of the other files.
"""

import ast
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from functools import cache

from dask_oarnight.freezing.authors import has_same_content, is_marked
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.selection import CODE
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs import files
from dask_oarnight.runs.past import Past
from dask_oarnight.saving.dependencies import stamps

# The constructor does nothing at night that a call could tell.
_HARMLESS = re.compile(r"print|(.*\.)?(OARNightCluster|Client)")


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
    for statement in _top_level(script):
        if label := _label(statement):
            parts.setdefault(label, []).append(ast.dump(statement))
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


@cache
def statements_before(script: str, line: int) -> str:
    """A digest of what the script's top level may have done to its process, when it is at that line.

    That is each earlier call and change of an object, all of a loop around the line, and the variables that they use.
    """
    tree = ast.parse(files.read_bytes(script))
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While) and _spans(node, line))
    last_line = max((loop.end_lineno or 0 for loop in loops), default=line)
    plain = [
        own
        for own in _top_level(tree)
        if own.lineno <= last_line and not _label(own) and not _spans(own, line)
    ]
    chosen = set(filter(_may_change_the_process, plain))
    while True:
        used = {name for statement in chosen for name in _names(statement, ast.Load)}
        more = {statement for statement in plain if used & _names(statement, ast.Store)}
        if more <= chosen:
            break
        chosen |= more
    content = [ast.dump(statement) for statement in plain if statement in chosen]
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def _spans(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= (statement.end_lineno or 0)


def _names(statement: ast.stmt, use: type[ast.expr_context]) -> set[str]:
    return {
        node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, use)
    }


def _may_change_the_process(statement: ast.stmt) -> bool:
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and not _HARMLESS.fullmatch(ast.unparse(node.func)):
            return True
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return True
    return False
