"""The files that hold values, and the budget that they keep to.

Small values share a file, since NFS is slow with many. A file is deleted once none of its values is needed.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dask_oarnight.saving.store.records import TaskJournal, TaskRecord, Value

_SHARED_SIZE = 2**24
# The files that workers are still filling may hold back this share of the budget.
_OPEN_SHARE = 0.25
# Values leave room for the journal, without which they are of no use.
_JOURNAL_SHARE = 0.05
_LINKS_SHARE = 0.5
# A value takes the place of others only if it is clearly worth more.
_ADVANTAGE = 2


class Grant(NamedTuple):
    """A new file that a worker may fill."""

    file: str
    capacity: int
    is_shared: bool


@dataclass
class _File:
    """A file of values."""

    # What counts against the budget: its capacity, until it is closed.
    size: int
    # The worker that may add to it.
    writer: str | None = None
    # The bytes that finished tasks have reported, and how many there will be.
    reported: int = 0
    expected: int | None = 0
    # By identity, the debt that each needed value spares.
    debts: dict[str, float] = field(default_factory=dict)
    is_kept: bool = False

    @property
    def is_complete(self) -> bool:
        return self.expected is not None and self.reported >= self.expected

    @property
    def worth(self) -> float:
        return sum(self.debts.values()) / max(self.size, 1)


class Space:
    """Does no I/O once it is made: the caller deletes the files in ``unneeded``."""

    def __init__(
        self, directory: Path, budget: int, journal: TaskJournal, earlier: Iterable[TaskRecord]
    ) -> None:
        self._budget, self._journal = budget, journal
        self._files = {path.name: _File(path.stat().st_size) for path in directory.glob("*.values")}
        self._size = sum(file.size for file in self._files.values())
        # What the links to files that are gone take.
        self.linked = 0
        self.unneeded: list[str] = []
        for record in earlier:
            if record.value and (file := self._files.get(record.value.file)):
                file.debts[record.identity] = record.debt
        for name in list(self._files):
            self._drop_if_unneeded(name)

    @property
    def used(self) -> int:
        """Without the part of open files that is not filled yet."""
        unfilled = sum(file.size - file.reported for file in self._files.values() if file.expected is None)
        return self._size - unfilled + self._journal.size + self.linked

    @property
    def room_for_links(self) -> int:
        """Values come first, and have room to grow."""
        return int((self._room() + self.linked) * _LINKS_SHARE)

    @property
    def is_full(self) -> bool:
        return self._size + self._journal.size >= self._budget

    def holds(self, value: Value) -> bool:
        return not value.file or value.file in self._files

    def reserve(self, writer: str, size: int, debt: float, writers: int) -> Grant | None:
        """Room for a value, with more for later ones if it is small. Less worthy values make way."""
        shared_size = min(_SHARED_SIZE, int(self._budget * _OPEN_SHARE / max(writers, 1)))
        is_shared = size <= shared_size // 4 and shared_size <= self._room()
        if not is_shared and not self._make_room(size, debt / size):
            return None
        grant = Grant(f"{os.urandom(8).hex()}.values", shared_size if is_shared else size, is_shared)
        self._files[grant.file] = _File(grant.capacity, writer, expected=None if is_shared else size)
        self._size += grant.capacity
        return grant

    def _room(self) -> int:
        journal = max(self._journal.size, int(self._budget * _JOURNAL_SHARE))
        return self._budget - journal - self._size - self.linked

    def _make_room(self, size: int, worth: float) -> bool:
        lacking = size - self._room()
        if lacking <= 0:
            return True
        movable = [
            (file.worth, name) for name, file in self._files.items() if file.is_complete and not file.is_kept
        ]
        leaving = []
        for own_worth, name in sorted(movable):
            if lacking <= 0 or own_worth * _ADVANTAGE > worth:
                break
            leaving.append(name)
            lacking -= self._files[name].size
        if lacking > 0:
            return False
        for name in leaving:
            self._drop(name)
        return True

    def close(self, name: str, size: int) -> None:
        """Its worker adds no more to it."""
        if file := self._files.get(name):
            self._size += size - file.size
            file.size = file.expected = size
            self._drop_if_unneeded(name)

    def forget_writer(self, writer: str) -> None:
        for name, file in list(self._files.items()):
            if file.writer == writer and not file.is_complete:
                file.expected = file.reported
                self._drop_if_unneeded(name)

    def add(self, value: Value, record: TaskRecord | None) -> None:
        """A worker has stored it. With no record, it is of no use."""
        if file := self._files.get(value.file):
            file.reported += value.size
            if record:
                file.debts[record.identity] = record.debt
            self._drop_if_unneeded(value.file)

    def keep(self, value: Value) -> None:
        """Later work rests on it, so it does not make way."""
        if file := self._files.get(value.file):
            file.is_kept = True

    def release(self, record: TaskRecord) -> None:
        if record.value and (file := self._files.get(record.value.file)):
            file.debts.pop(record.identity, None)
            self._drop_if_unneeded(record.value.file)

    def _drop_if_unneeded(self, name: str) -> None:
        file = self._files[name]
        if file.is_complete and not file.debts:
            self._drop(name)

    def _drop(self, name: str) -> None:
        self._size -= self._files.pop(name).size
        self.unneeded.append(name)
