"""What is remembered of each finished task, and the journal that holds it.

Each scheduler appends to a file of its own. A line is a CRC, a space, and a record as a JSON list.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dask_oarnight.runs import files


def digest_of(*parts: object) -> str:
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()


class Value(NamedTuple):
    """Where a task's pickled value is."""

    size: int
    # The script's classes that it needs, by name.
    classes: tuple[str, ...]
    # A small value is here, in base 64. Any other is in a file.
    inline: str = ""
    file: str = ""
    offset: int = 0
    checksum: str = ""


class TaskRecord(NamedTuple):
    """One finished run of a task. Its fields are stored in this order, so add new ones last."""

    identity: str
    name: str
    attempt: int
    # A digest of the versions of its dependencies, as it got them.
    lineage: str
    # Stands for the value. Two runs of a task have the same version only if they surely gave the same value.
    version: str
    may_vary: bool
    # The script, or a later graph, uses the value itself.
    is_wanted: bool
    seconds: float
    # With its share of the time of its unsaved ancestors.
    debt: float
    # A ``Dependencies``, in JSON.
    dependencies: str
    value: Value | None
    # When it ended, by the scheduler's clock.
    ended: float = 0
    is_fragile: bool = False


class TaskJournal:
    """Reads the earlier schedulers' records, and appends this one's."""

    def __init__(self, directory: Path) -> None:
        self._earlier = sorted(directory.glob("*.journal"))
        last = self._earlier[-1].stem.partition("-")[0] if self._earlier else "0"
        self._path = directory / f"{int(last) + 1:06}-{os.urandom(4).hex()}.journal"
        self.size = sum(path.stat().st_size for path in self._earlier)

    def read(self) -> dict[str, TaskRecord]:
        """The last record of each task, by identity."""
        records = {}
        for path in self._earlier:
            with suppress(OSError), open(path, "rb") as file:  # Its tasks run again.
                for line in file:
                    if record := _decode(line):
                        records[record.identity] = record
        return records

    def encode(self, record: TaskRecord) -> bytes:
        """The line to append, which counts in ``size`` from now on."""
        content = json.dumps(record, separators=(",", ":")).encode()
        line = b"%08x %s\n" % (zlib.crc32(content), content)
        self.size += len(line)
        return line

    def append(self, lines: Iterable[bytes]) -> None:
        with open(self._path, "ab", opener=files.private_opener) as file:
            # The first newline ends a line that a full disk cut short.
            file.write(b"".join((b"\n", *lines)))


def _decode(line: bytes) -> TaskRecord | None:
    checksum, _, content = line.rstrip(b"\n").partition(b" ")
    if not content or checksum != b"%08x" % zlib.crc32(content):
        return None
    record = TaskRecord(*json.loads(content)[: len(TaskRecord._fields)])
    if record.value is None:
        return record
    size, classes, *place = record.value
    return record._replace(value=Value(size, tuple(classes), *place))  # type: ignore[arg-type]
