"""The view's verdicts as an attempt starts, in the form that ``observer/booked.c`` reads."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dask_oarnight.freezing.view import View, date_of
from dask_oarnight.freezing.write_log import mark_path
from dask_oarnight.observer import records
from dask_oarnight.runs import files

_READS_COPY, _IS_PROMISED, _IS_ADDED, _IS_FOLDER = 1, 2, 4, 8
_HEADER, _ENTRY = struct.Struct("=II"), struct.Struct("=IIIIIIqq")


class _Redirection(NamedTuple):
    """A path, and what to read in its place."""

    path: str
    instead: str
    flags: int


def write(seen: View) -> Path | None:
    """None if compiled code has no use for one."""
    entries = list(_entries(seen))
    if not any(entry.flags & (_READS_COPY | _IS_PROMISED) for entry in entries):
        return None
    changed = [entry for entry in entries if entry.flags & _READS_COPY]
    rows = [*changed, *sorted(entries, key=lambda entry: os.fsencode(os.path.basename(entry.path)))]
    texts = bytearray()
    # Position 0 stands for none.
    rows.insert(len(changed), _Redirection("", "", 0))
    table = bytearray(_HEADER.pack(len(changed), len(rows)))
    positions = {entry.path: position for position, entry in enumerate(rows)}
    for path, instead, flags in rows:
        offsets = []
        for text in (*os.path.split(path), instead, mark_path(seen.log.directory, path)):
            offsets.append(_HEADER.size + _ENTRY.size * len(rows) + len(texts))
            texts += os.fsencode(text) + b"\0"
        table += _ENTRY.pack(
            *offsets, positions.get(os.path.dirname(path), 0) if path else 0, flags, *_state(path)
        )
    # A new name each time, since processes keep it mapped.
    target = seen.log.directory / f"table-{os.urandom(4).hex()}"
    with open(target, "wb", opener=files.private_opener) as file:
        file.write(table + texts)
    return target


def _entries(seen: View) -> Iterator[_Redirection]:
    """Modules are left to the import hooks, which know them by their live paths."""
    for name in seen.files:
        if not name.endswith(".py"):
            is_promised = seen.in_freeze(name) and not seen.author(name)
            flags = _READS_COPY * seen.is_changed_by_a_person(name) | _IS_PROMISED * bool(is_promised)
            yield _Redirection(name, seen.tree + name, flags)
    for folder in filter(seen.in_freeze, list(seen.folders)):
        yield _Redirection(
            folder, seen.tree + folder, _READS_COPY * seen.is_changed_by_a_person(folder) | _IS_FOLDER
        )
        for added in seen.corrections(folder)[0]:
            yield _Redirection(f"{folder}/{added}", f"{seen.tree}{folder}/{added}", _READS_COPY | _IS_ADDED)
    for path, name in seen.other_names():
        yield _Redirection(
            path, seen.instead_of(name) or name, _READS_COPY | _IS_FOLDER * (name in seen.folders)
        )


def _state(path: str) -> tuple[int, int]:
    with suppress(OSError):
        found = os.stat(path)
        return found.st_size if stat.S_ISREG(found.st_mode) else records.FOLDER, found.st_ctime_ns
    return records.ABSENT, 0


def covers(seen: View, name: str) -> bool:
    """Whether compiled code has had the booked version of that changed file, all through the attempt."""
    dates = [table.stat().st_mtime_ns for table in seen.log.directory.glob("table-*")]
    # The loader opens a compiled library by its own means.
    if not dates or name.endswith(".py") or ".so" in Path(name).suffixes:
        return False
    return bool(seen.in_freeze(name)) or date_of(name) < min(dates)
