"""The parameters that a command line gives, by name. Pure."""

import itertools
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dask_oarnight.campaigns.unfolding import Command, Template
from dask_oarnight.errors import BadInput

# With a leading zero, or with more digits than a float holds, it is more of a label than a number.
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,17})")
_REAL = re.compile(
    r"[+-]?(?:(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]{1,2}|inf|nan)"
)
_TRUTHS = {"true": True, "True": True, "false": False, "False": False}
_NAME = r"[^\W\d][\w./@-]*"
_OPTION = re.compile(rf"--?({_NAME})(?:=(.*))?", re.DOTALL)
# Hydra puts "+" or "++" before a new key.
_SETTING = re.compile(rf"\+{{0,2}}({_NAME})=(.*)", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"""['"\\;&|<>()#]""")
_NAME_BEFORE = re.compile(rf"""(?:^|[\s\0'"])(?:--?({_NAME})(?:=|[\s\0]+)|\+{{0,2}}({_NAME})=)['"]?\Z""")
_END_OF_WORD = re.compile(r"""['"]?(\Z|[\s\0;&|<>)])""")


def typed(word: str) -> Any:
    if _WHOLE.fullmatch(word):
        return int(word)
    return float(word) if _REAL.fullmatch(word) else _TRUTHS.get(word, word)


def _is_number(word: str) -> bool:
    return bool(_WHOLE.fullmatch(word) or _REAL.fullmatch(word))


def _is_value(word: str) -> bool:
    return _is_number(word) or not (word == "--" or _OPTION.fullmatch(word) or _SETTING.fullmatch(word))


def of_arguments(words: Sequence[str], with_unnamed: bool = True) -> dict[str, Any]:
    """A flag alone is true. A name with several values has their list. Words with no name are ``arg1`` and so on."""
    found: dict[str, list[Any]] = {}
    unnamed, pending = itertools.count(1), list(reversed(words))
    while pending:
        word = pending.pop()
        named = None if _is_number(word) else _OPTION.fullmatch(word) or _SETTING.fullmatch(word)
        if not named:
            if with_unnamed and word != "--":
                found[f"arg{next(unnamed)}"] = [typed(word)]
            continue
        values = found.setdefault(named[1], [])
        if named[2] is not None:
            values.append(typed(named[2]))
        elif pending and _is_value(pending[-1]):
            values.append(typed(first := pending.pop()))
            while _is_number(first) and pending and _is_number(pending[-1]):
                values.append(typed(pending.pop()))
        else:
            values.append(True)
    return {name: values[0] if len(values) == 1 else values for name, values in found.items()}


def _of_line(line: str) -> dict[str, Any]:
    """Short options are left out: in a line of shell, most are an interpreter's or a tool's."""
    words = line.split()
    if _SHELL_SYNTAX.search(line):
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words = list(lexer)
        except ValueError:
            return {}
    ends = (not word.strip(";&|<>()") or bool(re.fullmatch(r"-[A-Za-z]+", word)) for word in words if word)
    return of_arguments(["--" if word and next(ends) else word for word in words], with_unnamed=False)


class SweepParameters:
    """``words`` are what followed ``oarnight sweep --``. Commands from a file have only their own lines."""

    def __init__(self, words: Sequence[str]) -> None:
        self._template, self._is_line = Template([""]), len(words) == 1
        with suppress(BadInput):  # They were not a command.
            self._template = Template(words)
        self._brackets = [list(values) for values in self._template.brackets]
        self._names = _names(self._template.texts, self._brackets)

    def _chosen(self, number: int, command: Command) -> list[str]:
        """The last bracket varies fastest."""
        chosen: list[str] = []
        rest = number - 1
        for values in reversed(self._brackets):
            rest, position = divmod(rest, len(values))
            chosen.insert(0, values[position])
        return chosen if self._template.filled(chosen) == command.line.replace(command.uid, "{UID}") else []

    def of(self, number: int, command: Command, added: dict[str, Any]) -> dict[str, Any]:
        chosen = self._chosen(number, command)
        brackets = {
            name: typed(self._unquoted(value))
            for name, value in zip(self._names, chosen, strict=False)
            if name
        }
        return brackets | _of_line(command.line) | brackets | added | {"command": command.line}

    def _unquoted(self, value: str) -> str:
        is_quoted = self._is_line and len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        return value[1:-1] if is_quoted else value


def _names(texts: Sequence[str], brackets: Sequence[Sequence[str]]) -> list[str | None]:
    """A bracket that is an option's whole value has its name. None for an escaped one."""
    names: list[str | None] = []
    unnamed = itertools.count(1)
    for position, values in enumerate(brackets):
        after, is_last = texts[position + 1], position == len(brackets) - 1
        is_whole = (after or is_last) and _END_OF_WORD.match(after)
        are_options = any(_OPTION.fullmatch(value) and not _is_number(value) for value in values)
        named = _NAME_BEFORE.search(texts[position]) if is_whole and not are_options else None
        name = named and (named[1] or named[2])
        if values == ["["]:
            names.append(None)
        else:
            names.append(name if name and name not in names else f"arg{next(unnamed)}")
    return names
