"""What an attempt's processes note before they change a file or start a program. ``authors`` reads it.

Marks are links, which NFS shows at once. The observer library makes them too.
"""

import os
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

# Each process marks this many files that its own run has not frozen, for the sake of other runs.
_MOST_FOR_OTHERS = 1000
_YOUNG = 2 * 10**9
FOLDER = "folder"
# The kind of mark that the supervisor makes for a frozen file that is gone.
MISSING_AT_START = "missing-"
PROGRAMS = "programs-"


def with_real_parent(path: str) -> str:
    """A link keeps its own name, so that it stays frozen when it is pointed elsewhere."""
    folder, last = os.path.split(path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), last))


def dated(date: int) -> str:
    """A mark holds the file's date, which shows whether the change took place. A young file may keep its date."""
    return "young" if time.time_ns() - date < _YOUNG else str(date)


def mark_path(directory: Path, path: str, kind: str = "") -> Path:
    from hashlib import sha256

    return directory / (kind + sha256(os.fsencode(path)).hexdigest()[:24])


def read_mark(directory: Path, path: str, kind: str = "") -> str | None:
    try:
        return os.readlink(mark_path(directory, path, kind))
    except OSError:
        return None


class WriteLog:
    """One process's end. What cannot be written is left out: a full disk must not fail the user's call."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._marked: dict[str, str] = {}
        self._for_others, self._programs = count(), count()

    def has_changed(self, path: str, date: int) -> bool:
        """Whether this process has marked the file, which now has that date."""
        return self._marked.get(path, str(date)) != str(date)

    def mark(self, path: str, content: str, kind: str = "") -> None:
        """``content`` is from ``dated``, or ``FOLDER``."""
        if kind or path not in self._marked:
            self._marked |= {} if kind else {path: content}
            with suppress(OSError):  # The first mark stands.
                os.symlink(content, mark_path(self.directory, path, kind))

    def mark_for_others(self, path: str, content: str) -> None:
        if any(str(each) in self._marked for each in (path, *Path(path).parents)):
            return
        number = next(self._for_others)
        if number < _MOST_FOR_OTHERS:
            self.mark(path, content)
        elif number == _MOST_FOR_OTHERS:
            self.program_starts(is_python=False)  # From here on, this process too writes unseen.

    def program_starts(self, is_python: bool) -> str:
        """One whose writing is not seen. Returns what ``program_ends`` takes."""
        token = f"{os.getpid()}.{next(self._programs)}"
        self._append(token, "python" if is_python else "other")
        return token

    def program_ends(self, token: str) -> None:
        self._append(token, "end")

    def _append(self, token: str, event: str) -> None:
        path = self.directory / f"{PROGRAMS}{os.uname().nodename}-{os.getpid()}"
        with suppress(OSError), open(path, "a", encoding="ascii") as file:
            file.write(f"{token} {event} {time.time_ns()}\n")
