"""From a command with brackets to the commands that it stands for. Pure."""

import hashlib
import itertools
import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from dask_oarnight.errors import BadInput

MOST_COMMANDS = 1_000_000
# Linux's limit on one argument, which is what a command is to its shell.
LONGEST_COMMAND = 128 * 1024 - 1
# No argument can hold it, so it marks where one ends.
_GAP = "\0"
_BRACKET = re.compile(r"\\\[|\[([^\[\]]*)\]")
_NUMBER = r"([+-]?(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?)"
_RANGE = re.compile(f"{_NUMBER}:{_NUMBER}(?::{_NUMBER})?")
_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\S)+""")
# ${UID} is the shell's.
UID = re.compile(r"(?<!\$)\{UID\}")


class Command(NamedTuple):
    """A line of shell, and the id that follows from it."""

    uid: str
    line: str


def too_many(number: str) -> BadInput:
    return BadInput(f"That makes {number} commands, and a sweep takes up to {MOST_COMMANDS:,}. Split it.")


class _Range:
    """Counted before it is listed, and in decimal, where three tenths are 0.3."""

    def __init__(self, typed: str, start: str, stop: str, step: str | None) -> None:
        self._start, self._step = Decimal(start), Decimal(step or 1)
        if not self._step:
            raise BadInput(f"{typed} has a step of 0. Write it like [0:100:5].")
        self.size = math.ceil((Fraction(stop) - Fraction(start)) / Fraction(self._step))
        if self.size < 1:
            raise BadInput(
                f"{typed} is empty: a range stops before its end, like [1:10] or [10:0:-1]. "
                "For a plain bracket, write \\[."
            )
        self._width = len(start) if re.fullmatch(r"0[0-9]+", start) else 0

    def __iter__(self) -> Iterator[str]:
        return (f"{self._start + index * self._step:f}".zfill(self._width) for index in range(self.size))


class Template:
    """One word is a line of shell. Several are a program and its arguments, and each stays one word."""

    def __init__(self, words: Sequence[str]) -> None:
        self._is_line = len(words) == 1
        # Those like [1,2,4], which stay as they are: many programs take a list so.
        self.lists: list[str] = []
        # The values of each bracket, and what stands before, between and after the brackets.
        self.brackets: list[list[str] | _Range] = []
        self.texts: list[str] = []
        typed, position = _GAP.join(words), 0
        for match in _BRACKET.finditer(typed):
            if values := self._values(match):
                self.texts.append(typed[position : match.start()])
                self.brackets.append(values)
                position = match.end()
        self.texts.append(typed[position:])
        self.size = math.prod(part.size if isinstance(part, _Range) else len(part) for part in self.brackets)

    def _values(self, match: re.Match[str]) -> list[str] | _Range | None:
        inside = match[1]
        if inside is None:
            return ["["]
        if bounds := _RANGE.fullmatch(inside):
            return _Range(match[0], bounds[1], bounds[2], bounds[3])
        # The shell's [ -f file ] starts with a space, and an index or a glob holds none.
        if not inside or inside[0].isspace() or inside[0] == _GAP:
            return None
        if self._is_line:
            values = _SHELL_WORD.findall(inside)
        else:
            values = inside.removesuffix(_GAP).split(_GAP) if _GAP in inside else inside.split()
        if len(values) > 1 and all(value.endswith(",") for value in values[:-1]):
            return [value.removesuffix(",") for value in values]
        if len(values) == 1 and "," in inside:
            self.lists.append(match[0])
        return values if len(values) > 1 else None

    def filled(self, chosen: Sequence[str]) -> str:
        """The command with one value for each bracket."""
        line = "".join(itertools.chain(*zip(self.texts, [*chosen, ""], strict=True)))
        return line if self._is_line else " ".join(map(_quote, line.split(_GAP)))

    def __iter__(self) -> Iterator[str]:
        return map(self.filled, itertools.product(*self.brackets))


def _quote(word: str) -> str:
    """{UID} will be a plain word, and needs no quotes."""
    plain = UID.sub("0", word)
    return word if shlex.quote(plain) == plain else shlex.quote(word)


def check_number(size: int) -> None:
    if size > MOST_COMMANDS:
        raise too_many(f"{size:,}" if size < 10**18 else "far too many")


def unfold(templates: Sequence[Template], repeat: int = 1) -> list[Command]:
    check_number(sum(template.size for template in templates) * repeat)
    commands = identify(line for _ in range(repeat) for template in templates for line in template)
    return [Command(uid, UID.sub(uid, line) if "{UID}" in line else line) for uid, line in commands]


def notes(templates: Sequence[Template]) -> list[str]:
    lists = (typed for template in templates for typed in template.lists)
    return [
        f"{typed} is passed on as it is. For one command for each value, write {typed.replace(',', ' ')}."
        for typed in itertools.islice(lists, 1)
    ]


def identify(lines: Iterable[str]) -> list[Command]:
    """An id rests on the text alone, and on how many equal lines came before: it holds in another sweep."""
    seen: Counter[str] = Counter()
    commands: list[Command] = []
    for line in lines:
        encoded = line.encode(errors="surrogateescape")
        if len(encoded) > LONGEST_COMMAND:
            raise BadInput(
                f"Command {len(commands) + 1} is longer than a shell takes (128 KiB). Put it in a script."
            )
        seen[line] += 1
        commands.append(Command(hashlib.sha256(b"%d %b" % (seen[line], encoded)).hexdigest()[:16], line))
    return commands
