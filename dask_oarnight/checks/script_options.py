"""The options that a script gives its own ``OARNightCluster``, as far as they can be read without running it."""

import ast
from collections.abc import Mapping
from typing import Any

from dask_oarnight import text
from dask_oarnight.checks import preflight
from dask_oarnight.checks.source_facts import called_name, cluster_classes
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config

# The constructor's own arguments, which are no part of a booking.
_NOT_OPTIONS = (
    "loop",
    "asynchronous",
    "silence_logs",
    "job_cls",
    "scheduler_cls",
    "dashboard_address",
    "host",
)
_COMPUTED = object()


def beneath(given: Mapping[str, Any], program: Program) -> tuple[dict[str, Any], list[str]]:
    """The ``given`` options over the script's literal ones, and what the user should know."""
    calls = _constructor_calls(program) if program.is_python else []
    own: dict[str, Any] = {}
    unread = []
    for name in dict.fromkeys(name for call in calls for name in call):
        first, *others = (call.get(name) for call in calls)
        if given.get(name) is not None or name in _NOT_OPTIONS:
            continue
        if first is _COMPUTED or any(other != first for other in others):
            unread.append(name)
        elif first is not None and (name, first) != ("config_name", config.SECTION):
            own[name] = first
    notes = [f"Taken from the script's OARNightCluster: {', '.join(own)}."] if own else []
    if unread:
        notes.append(
            f"NOT taken from the script's OARNightCluster, since only running it would tell: {text.some_of(unread, 100)}. "
            "Give them as options of the booking."
        )
    return {**given, **own}, notes


def _constructor_calls(program: Program) -> list[dict[str, object]]:
    tree = preflight.parse_script(program.script)
    classes = cluster_classes(tree)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call) and called_name(node) in classes)
    return list(map(_keywords, calls))


def _keywords(call: ast.Call) -> dict[str, object]:
    found = {"n_workers": _literal(call.args[0])} if call.args else {}
    for keyword in call.keywords:
        found[keyword.arg or ast.unparse(keyword)] = _literal(keyword.value) if keyword.arg else _COMPUTED
    return found


def _literal(expression: ast.expr) -> object:
    try:
        return ast.literal_eval(expression)
    except (ValueError, TypeError, RecursionError):
        return _COMPUTED
