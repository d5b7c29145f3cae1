"""Decides whether all that a task did is in its receipt. If not, it must always run again."""

import os
import threading
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any

from dask_oarnight.results import stamps
from dask_oarnight.results.autosave.written_bytes import WrittenBytes
from dask_oarnight.results.keys import Mentions
from dask_oarnight.results.observation import CannotCheck, Observation
from dask_oarnight.results.places import is_under
from dask_oarnight.results.receipt import FileEntry, Receipt, Use
from dask_oarnight.results.validity import Validity, log_stamp

_MOST_NAMES = 64
_lock = threading.Lock()
_running: set["Effects"] = set()


def with_names_among(values: Iterable[Any], mentions: Mentions) -> Mentions:
    """A task may get the name of its file from another task."""
    found = []
    for value in values:
        is_short_list = type(value) in (list, tuple) and len(value) <= _MOST_NAMES
        found += [item for item in (value if is_short_list else (value,)) if isinstance(item, str | PurePath)]
    if not found:
        return mentions
    return Mentions(mentions.paths, mentions.in_arguments, [*mentions.strings, *map(str, found)])


class Effects:
    """A context manager around one task. ``dask_folder`` is where Dask spills and shuffles."""

    def __init__(
        self, validity: Validity, mentions: Mentions, counters: WrittenBytes, dask_folder: str
    ) -> None:
        self._places, self._counters, self._dask_folder = validity.places, counters, dask_folder
        self._observation = Observation(validity, mentions)
        self.watch = self._observation.watch
        # What the tasks beside this one were seen to write. Their helper threads cannot be told from its own.
        self._by_neighbours = 0

    def __enter__(self) -> "Effects":
        with _lock:
            _running.add(self)
        self._before = self._counters.read()
        self.watch.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.watch.__exit__()
        self._after = self._counters.read()
        self._seen_size = self._size_so_far()
        with _lock:
            _running.discard(self)
            for other in _running:
                other._by_neighbours += self._seen_size

    def _own(self, paths: Iterable[str]) -> list[str]:
        return [path for path in list(paths) if not is_under(path, self._dask_folder)]

    def _size_so_far(self) -> int:
        watch = self.watch
        if not watch.written and not watch.appended:
            return 0
        before = dict.fromkeys(watch.written, 0) | watch.appended
        return sum(max(stamps.dates(path).size - before[path], 0) for path in self._own(before))

    def receipt(self, returned_nothing: bool) -> Receipt:
        """Raises ``CannotCheck``, with what the task did."""
        if self.watch.effect:
            raise CannotCheck(self.watch.effect)
        receipt = self._observation.receipt()
        # A checkpointed call within the task vouches for it.
        if not self.watch.receipts:
            self._check_files(receipt)
            self._check_bytes()
            has_written = (
                self._own((*self.watch.written, *self.watch.appended)) or self._observation.made_unseen
            )
            if returned_nothing and not has_written:
                raise CannotCheck("it returns None and writes no file, so its purpose is unseen")
        receipt.files += self._logs_and_folders()
        return receipt

    def _check_files(self, receipt: Receipt) -> None:
        watch = self.watch
        covered = {file.path for file in receipt.files}
        for path in self._own(watch.written):
            found = stamps.dates(path)
            was_read = path in watch.read and watch.read[path].is_file
            if path in watch.edited or was_read or (watch.written[path] and found == stamps.ABSENT):
                raise CannotCheck("it changes or removes a file that was there")
            if found.is_file and path not in covered:
                raise CannotCheck("it leaves a temporary file")
        if not all(map(self._observation.is_lasting, self._own(watch.appended))):
            raise CannotCheck("it leaves a temporary file")

    def _check_bytes(self) -> None:
        before, after = self._before, self._after
        own = after.own_thread - before.own_thread
        by_helpers = after.most_by_helpers - before.least_by_helpers
        explained = self._seen_size + after.logged - before.logged
        explained += sum(max(stamps.dates(path).size, 0) for path in self._observation.made_unseen)
        if own + by_helpers <= explained:
            return
        # Twice, since a neighbour's file may be between two names.
        if own > explained or not any(own + by_helpers <= explained + self._neighbours() for _ in range(2)):
            raise CannotCheck("it writes to something that cannot be checked")

    def _neighbours(self) -> int:
        with _lock:
            running = list(_running)
        return self._by_neighbours + sum(other._size_so_far() for other in running)

    def _logs_and_folders(self) -> list[FileEntry]:
        watch, entries = self.watch, []
        for path in filter(self._observation.is_lasting, self._own(watch.appended)):
            if (found := stamps.dates(path)).is_file:
                entries.append(FileEntry(path, Use.APPENDED, log_stamp(path, found.size)))
        for path in filter(os.path.isdir, self._own(watch.made_folders)):
            if self._observation.is_lasting(path):
                entries.append(FileEntry(path, Use.WRITTEN, stamps.dates(path)))
            elif not watch.receipts:
                raise CannotCheck("it leaves a temporary folder")
        return entries
