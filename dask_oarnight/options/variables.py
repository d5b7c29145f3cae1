"""Expands ``$NAME`` in paths and arguments, as the shell does under dask-jobqueue, but runs nothing."""

import os
import re
import shlex

_VARIABLE = re.compile(
    r"\$(?P<bare>[A-Za-z_]\w*)|\$\{(?P<braced>[A-Za-z_]\w*)(?::?[-=](?P<default>(?:[^{}]|\{[^{}]*\})*))?\}",
    re.ASCII,
)
_QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'""")


def expand(words: str) -> tuple[str, list[str]]:
    """The text with each variable's value, and the variables that have none."""
    unset: list[str] = []

    def value_of(match: re.Match[str]) -> str:
        name = match["bare"] or match["braced"]
        if os.environ.get(name):
            return os.environ[name]
        if match["default"] is None:
            unset.append(f"${name}")
        return _VARIABLE.sub(value_of, match["default"] or "")

    return _VARIABLE.sub(value_of, words), unset


def needs_a_shell(words: str) -> bool:
    """Whether the text holds a command, or a form of variable that ``expand`` does not know."""
    return bool(re.search(r"`|\$[({$]", _VARIABLE.sub(lambda match: match["default"] or "", words)))


def _shielded(line: str) -> str:
    """With a null in place of each ``$`` that quoting makes plain text."""

    def shield(quoted: re.Match[str]) -> str:
        return quoted[0] if quoted[0].startswith('"') else quoted[0].replace("$", "\0")

    return _QUOTED.sub(shield, line)


def runs_a_command(line: str) -> bool:
    return "$(" in _shielded(line)


def split(line: str) -> list[str]:
    """The line's words, with variables expanded outside single quotes."""
    return [expand(word)[0].replace("\0", "$") for word in shlex.split(_shielded(line))]
