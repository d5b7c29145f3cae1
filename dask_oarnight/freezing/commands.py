"""The programs that a run starts: it notes when they are alive, and hands them the copies of what ``freeze`` names."""

import functools
import os
import re
import shlex
import subprocess
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dask_oarnight.freezing import view
from dask_oarnight.freezing.view import View

# A Python child that has this folder on its path, and this variable, takes its parent's view.
STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")
VIEW = "OARNIGHT_VIEW"

# One call of Python, which heeds PYTHONPATH.
_PLAIN_PYTHON = re.compile(r"\S*python[\d.]*(?!( -\w+)* -[a-zA-Z]*[IES])( |$)")
_SHELL_TOKEN = re.compile(
    r"""(?P<word>(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|<>()'"\\])+)|[<>]+[|&]?|[;&|()\n]"""
)
_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_EXPANDS = re.compile(r"[$`*?\[{]")
_PLAIN_START = re.compile(r"""([^$`*?\[{'"\\]*)/(.*)""", re.DOTALL)


class Words:
    """Puts the copy's path in place of each word of a command that names something in ``freeze``."""

    def __init__(self, seen: View) -> None:
        self._view = seen

    def _copy_of(self, path: str) -> str | None:
        """Python finds the booked code by itself, and should know it by its live path."""
        name = self._view.name_of(path)
        if not name or not self._view.in_freeze(name) or name.endswith(".py"):
            return None
        is_rewritten = name in self._view.files and self._view.author(name)
        return None if is_rewritten else self._view.tree + name

    def in_word(self, word: str, directory: str | None) -> str:
        """The word, or what follows its ``=``, may be a path. ``directory`` is None if it is not known."""
        option, equals, value = word.partition("=")
        for start, path in (("", word), (option + equals, value)):
            if path and (directory or os.path.isabs(path)):
                copy = self._copy_of(os.path.join(directory or "", path))
                if copy and os.path.exists(copy):
                    return start + copy + (os.sep if path.endswith(os.sep) else "")
        return word

    def in_words(self, words: Sequence[str], directory: str) -> list[str]:
        """A program's name is looked up on PATH, unless it holds a slash."""
        if at := _place_of_line(words):
            return [*words[:at], self.in_line(words[at], directory), *words[at + 1 :]]
        return [
            self.in_word(word, directory) if position or os.sep in word else word
            for position, word in enumerate(words)
        ]

    def in_line(self, line: str, directory: str | None) -> str:
        """A line of shell. What it writes with ``>`` and the folders that it enters stay the live ones."""
        previous = ";"

        def replace(token: re.Match[str]) -> str:
            nonlocal previous, directory
            typed, before = token[0], previous
            previous = typed
            is_program = before in ";&|(\n" and os.sep not in typed and "=" not in typed
            if not token["word"] or is_program or before.startswith(">"):
                # The end of a subshell undoes its "cd", if it had one.
                directory = None if typed == ")" and has_moved else directory
                return typed
            if before in ("cd", "pushd"):
                is_known = directory and not _EXPANDS.search(typed) and not typed.startswith(("-", "~"))
                directory = os.path.join(str(directory), *shlex.split(typed)) if is_known else None
                return typed
            return self._in_typed_word(typed, directory)

        has_moved = bool(re.search(r"\b(cd|pushd)\b", line))
        return _SHELL_TOKEN.sub(replace, line)

    def _in_typed_word(self, typed: str, directory: str | None) -> str:
        if _EXPANDS.search(typed):
            # Only the shell knows the rest, as in conf/*.yaml.
            parts = _PLAIN_START.fullmatch(typed)
            start = self._in_typed_word(parts[1], directory) if parts and parts[1] else None
            return f"{start}/{parts[2]}" if parts and start else typed
        word = "".join(shlex.split(typed))
        meant = os.path.expanduser(word) if typed.startswith("~") else word
        new = self.in_word(meant, directory)
        if new == meant:
            return typed
        # NAME=VALUE is an assignment only while its name is not quoted.
        start = word[: word.find("=") + 1] if not new.startswith(self._view.tree) else ""
        return (shlex.quote(start) if start else "") + shlex.quote(new[len(start) :])


def _place_of_line(words: Sequence[str]) -> int | None:
    """In ``sh -c LINE``."""
    is_shell = any(os.path.basename(word) in _SHELLS for word in words[:2])
    if not is_shell or "-c" not in words[:-1]:
        return None
    at = words.index("-c") + 1
    return at + (words[at] == "--")


def _starting(command: Any, is_line: bool, options: Mapping[str, Any]) -> tuple[Any, str | None]:
    """The command to run; and, if its writing will not be seen, its token in the log."""
    seen, token = view.current, None
    if not seen or view.thread.is_suspended:
        return command, None
    with view.suspended(), suppress(Exception):  # Popen says what is wrong with its arguments.
        words = list(map(os.fsdecode, command if isinstance(command, list | tuple) else [command]))
        at = 0 if is_line else _place_of_line(words)
        line = " ".join(words) if at is None else words[at]
        is_compound = at is not None and not set(line).isdisjoint(";&|>`(\n")
        variables = os.environ if options.get("env") is None else options["env"]
        has_view = VIEW in variables and STARTUP in str(variables.get("PYTHONPATH"))
        if is_compound or not has_view or not _PLAIN_PYTHON.match(line):
            token = seen.log.program_starts(is_python="python" in line or ".py" in line)
        if seen.has_freeze:
            directory = os.path.abspath(os.fsdecode(options.get("cwd") or os.curdir))
            if is_line and isinstance(command, str):
                command = Words(seen).in_line(command, directory)
            elif (
                isinstance(command, list | tuple) and (new := Words(seen).in_words(words, directory)) != words
            ):
                command = new
    return command, token


def _ended(token: str | None) -> None:
    if token and view.current:
        with view.suspended():
            view.current.log.program_ends(token)


@functools.cache
def install() -> None:
    start, system = subprocess.Popen.__init__, os.system

    @functools.wraps(start)
    def start_process(self: Any, args: Any, *more: Any, **options: Any) -> None:
        args, token = _starting(args, bool(options.get("shell")), options)
        if token:
            # subprocess keeps the object for as long as its process runs.
            weakref.finalize(self, _ended, token).atexit = False
        start(self, args, *more, **options)

    @functools.wraps(system)
    def run_line(command: Any) -> int:
        command, token = _starting(command, True, {})
        try:
            return system(command)
        finally:
            _ended(token)

    run_line.__module__ = "os"
    subprocess.Popen.__init__ = start_process  # type: ignore[method-assign]
    os.system = run_line
