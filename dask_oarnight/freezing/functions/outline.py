"""Writes a function's code out as a script, for the checks by day and for people to read. It is never run."""

import ast
import inspect
import linecache
import textwrap
import types
import warnings
from collections.abc import Collection, Iterable
from tokenize import TokenError

from dask_oarnight.freezing import code

_HEADER = """\
# An outline of what was booked. The run loads the pickle beside it.
from __future__ import annotations
"""


def outline(functions: Iterable[types.FunctionType], modules: Collection[str]) -> str:
    lines = [f"import {name}" for name in sorted(modules)]
    sources, known = [], set[str]()
    for function in filter(_is_users, functions):
        if source := _source(function):
            sources.append(source)
            known |= _within_reach(function, source)
    lines += [" = ".join([*sorted(known), "..."])] if known else []
    return "\n\n".join([_HEADER + "\n".join(lines) + "\n", *dict.fromkeys(sources)])


def texts(functions: Iterable[types.FunctionType]) -> dict[str, list[str]]:
    """The lines of the cells and files that define them, for the night's tracebacks."""
    paths = {function.__code__.co_filename for function in filter(_is_users, functions)}
    return {path: lines for path in sorted(paths) if (lines := linecache.getlines(path))}


def _is_users(function: types.FunctionType) -> bool:
    return not code.is_library_file(function.__code__.co_filename)


def _source(function: types.FunctionType) -> str | None:
    """Of the body and its signature. A lambda has no lines of its own, and some prompts keep none."""
    if not function.__code__.co_name.isidentifier():
        return None
    try:
        source = textwrap.dedent(inspect.getsource(function.__code__))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They were given when it was defined.
            tree = ast.parse(source)
            compile(tree, "", "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError, TokenError):
        return None
    match tree.body:
        case [ast.FunctionDef(name) | ast.AsyncFunctionDef(name)] if name == function.__code__.co_name:
            return source
    return None


def _within_reach(function: types.FunctionType, source: str) -> set[str]:
    """The names in its source that had a value: all but the globals that it reads and that are not there."""
    used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
    missing = set(code.facts(function.__code__).globals) - function.__globals__.keys()
    return used - missing
