"""Reads a file of commands, however it was saved."""

import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO

from dask_oarnight.campaigns.unfolding import LONGEST_COMMAND, MOST_COMMANDS, too_many
from dask_oarnight.errors import BadInput

_UNDECODED = re.compile("[\0\ud800-\udfff]")


def _lines(file: BinaryIO, name: str) -> Iterator[tuple[int, str]]:
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    # The standard library keeps its detector of UTF-8, 16 and 32 in the json module.
    reader = io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)), "surrogateescape")
    advice = "Save it as plain text, in UTF-8."
    try:
        for number, line in enumerate(iter(lambda: reader.readline(LONGEST_COMMAND + 2), ""), 1):
            if _UNDECODED.search(line):
                raise BadInput(f"{name}, line {number}, is neither UTF-8 nor UTF-16 text. {advice}")
            if len(line) > LONGEST_COMMAND + 1:
                raise BadInput(f"{name}, line {number}, is longer than a shell takes. Put it in a script.")
            # Files that were joined have a mark each, and DOS ends one with Ctrl-Z.
            yield number, line.lstrip("\ufeff").rstrip("\n\x1a")
    except UnicodeError:
        raise BadInput(f"{name} is not valid {reader.encoding}. {advice}") from None


def _ends_in_escape(line: str) -> bool:
    return (len(line) - len(line.rstrip("\\"))) % 2 == 1


def read_commands(file: BinaryIO, name: str) -> list[tuple[int, str]]:
    """Each command, after the number of its last line."""
    commands, begun = [], ""
    for number, line in _lines(file, name):
        line = (begun + line).lstrip()
        begun = ""
        if not line or line.startswith("#"):
            continue
        if _ends_in_escape(line):
            begun = line[:-1]
            continue
        bare = line.rstrip()
        # An escaped space at the end stays.
        commands.append((number, line[: len(bare) + 1] if _ends_in_escape(bare) else bare))
        if len(commands) > MOST_COMMANDS:
            raise too_many(f"more than {MOST_COMMANDS:,}")
    if begun:
        raise BadInput(f"{name} ends with a backslash, in the middle of a command. Finish that line.")
    if not commands:
        raise BadInput(f"{name} holds no command. Write one on each line.")
    return commands
