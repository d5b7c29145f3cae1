"""A job has no standard input. A script that reads it is told so, where an empty one would give a wrong result."""

import io
import sys
from typing import NoReturn

_WORDS = "Standard input is not kept for the night. Put the input in a file, and name that in the arguments."


class _Absent(io.FileIO):
    def readinto(self, *_: object) -> NoReturn:
        from dask_oarnight.night.context import session

        # The script may catch the error.
        if own := session():
            own.note(f"The script tried to read its input. {_WORDS}")
        raise OSError(_WORDS)

    read = readall = readinto


def refuse_reading() -> None:
    raw = _Absent(0, closefd=False)
    raw.name = "<stdin>"
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BufferedReader(raw), "utf-8")  # type: ignore[misc]
