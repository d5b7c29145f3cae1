"""The programs that a run starts: it notes when they are alive."""

import functools
import os
import re
import subprocess
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dask_oarnight.freezing import view

# A Python child that has this folder on its path, and this variable, takes its parent's view.
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
VIEW = "OARNIGHT_VIEW"

# One call of Python, which heeds PYTHONPATH.
_PLAIN_PYTHON = re.compile(r"\S*python[\d.]*(?!( -\w+)* -[a-zA-Z]*[IES])( |$)")
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")


def _place_of_line(words: Sequence[str]) -> int | None:
    """In ``sh -c LINE``."""
    is_shell = any(os.path.basename(word) in _SHELLS for word in words[:2])
    if not is_shell or "-c" not in words[:-1]:
        return None
    at = words.index("-c") + 1
    return at + (words[at] == "--")


def _starting(command: Any, is_line: bool, options: Mapping[str, Any]) -> str | None:
    """If its writing will not be seen, its token in the log."""
    seen = view.current
    if not seen or view.thread.is_suspended:
        return None
    with view.suspended(), suppress(Exception):  # Popen says what is wrong with its arguments.
        words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
        at = 0 if is_line else _place_of_line(words)
        line = " ".join(words) if at is None else words[at]
        is_compound = at is not None and not set(line).isdisjoint(";&|>`(\n")
        variables = os.environ if options.get("env") is None else options["env"]
        has_view = VIEW in variables and STARTUP in str(variables.get("PYTHONPATH"))
        if is_compound or not has_view or not _PLAIN_PYTHON.match(line):
            return seen.log.program_starts(is_python="python" in line or ".py" in line)
    return None


def _ended(token: str | None) -> None:
    if token and view.current:
        with view.suspended():
            view.current.log.program_ends(token)


@functools.cache
def install() -> None:
    start, system = subprocess.Popen.__init__, os.system

    @functools.wraps(start)
    def start_process(self: Any, args: Any, *more: Any, **options: Any) -> None:
        token = _starting(args, bool(options.get("shell")), options)
        if token:
            # subprocess keeps the object for as long as its process runs.
            weakref.finalize(self, _ended, token).atexit = False
        start(self, args, *more, **options)

    @functools.wraps(system)
    def run_line(command: Any) -> int:
        token = _starting(command, True, {})
        try:
            return system(command)
        finally:
            _ended(token)

    run_line.__module__ = "os"
    subprocess.Popen.__init__ = start_process  # type: ignore[method-assign]
    os.system = run_line
