"""Keeps logs within ``log_limit``. A process writes to its node's disk, and a bounded copy goes to the run's folder.

So a flood of output never fills the home, and a full home never fails a ``print``.
"""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.freezing import view
from dask_oarnight.runs import files
from dask_oarnight.runs.paths import log_tail

# Shares of the limit. The rest is for the supervisor's and the agents' own few lines.
SCRIPT_SHARE, WORKERS_SHARE, SCHEDULER_SHARE = 0.65, 0.25, 0.05
# While nothing is printed, the looks grow rarer: a node under measurement should be quiet.
_PERIOD, _LONGEST_PERIOD, _TAIL_PERIOD = 0.1, 1, 2
_BLOCK = _LONGEST_TAIL = 2**20
_LEAST_SHARE = 2000


class Spool:
    """One log, of at most ``share`` bytes. ``source`` is the descriptor of the file that the process appends to."""

    def __init__(self, source: int, log: Path, share: float, note: Callable[[str], None]) -> None:
        self.source, self._log, self._note = source, log, note
        share = max(int(share), _LEAST_SHARE)
        self._tail = min(share // 8, _LONGEST_TAIL)
        # While the process runs, its tail is in a file beside the log, and in that file's draft.
        self._room = share - 2 * self._tail - 400
        # How much of the source has been copied or cut, has been seen, and has been freed.
        self._done = self._seen = self._freed = 0
        self._is_cut, self._tail_due = False, 0.0
        self._lock = threading.Lock()
        with suppress(OSError):  # The first output tries again.
            self._append(b"")

    @property
    def size(self) -> int:
        return os.fstat(self.source).st_size

    def last_lines(self, number: int) -> str:
        size = self.size
        start = max(size - 400 * number, self._freed)
        content = os.pread(self.source, size - start, start).decode(errors="replace")
        return "\n".join(content.rstrip().splitlines()[-number:])

    def copy(self, is_over: bool = False) -> None:
        """``is_over`` says that the process has ended, so that its tail can join the log."""
        with self._lock, view.suspended():
            size = self.size
            if size < self._seen:  # A shell has opened /dev/stdout with ">".
                self._done = self._freed = 0
            self._seen = size
            try:
                self._copy_head(size)
                if size > self._done:
                    self._copy_tail(size, is_over)
            except OSError as error:
                if files.is_lack_of_room(error):
                    self._note(f"{files.no_room(self._log.parent, error)} Logs may lack some output.")
                    self._give_room_back()
            self._free(size - 2 * _LONGEST_TAIL if self._is_cut else min(self._done, size - _LONGEST_TAIL))

    def _copy_head(self, size: int) -> None:
        while not self._is_cut and size > self._done:
            if self._room <= 0:
                self._is_cut = True
                self._append(
                    b"\noarnight: This log has reached its share of log_limit. Only its end is kept.\n"
                )
                return
            block = os.pread(self.source, min(size - self._done, self._room, _BLOCK), self._done)
            self._append(block)
            self._done, self._room = self._done + len(block), self._room - len(block)

    def _copy_tail(self, size: int, is_over: bool) -> None:
        if not is_over and time.monotonic() < self._tail_due:
            return
        self._tail_due = time.monotonic() + _TAIL_PERIOD
        start = max(size - self._tail, self._done)
        tail = os.pread(self.source, size - start, start)
        if start > self._done:
            cut = text.size(start - self._done)
            tail = f"oarnight: {cut} were cut here.\n".encode() + tail
        if not is_over:
            with files.publishing(log_tail(self._log)) as file:
                file.write(tail)
            return
        log_tail(self._log).unlink(missing_ok=True)
        self._append(tail)
        if start > self._done:
            self._note("The middle of a log was cut, to keep within log_limit. The log says how much.")
        self._done = size

    def _append(self, content: bytes) -> None:
        # Closing the file each time is what makes NFS show it to other hosts.
        with open(self._log, "ab", buffering=0, opener=files.private_opener) as log:
            before = log.tell()
            try:
                while content:
                    content = content[log.write(content) :]
            except OSError:
                log.truncate(before)  # The next try writes all of it.
                raise

    def _give_room_back(self) -> None:
        """A quota does not show in the free space, so the share was too large. The results need the room more."""
        with suppress(OSError):  # It could not even be made.
            if (excess := self._log.stat().st_size - _LONGEST_TAIL) > 0 and not self._is_cut:
                os.truncate(self._log, _LONGEST_TAIL)
                self._done, self._room = max(self._done - excess, 0), 0

    def _free(self, end: int) -> None:
        """Punch a hole in the source, whose disk must not fill either."""
        end -= end % _BLOCK
        if end > self._freed and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError), mmap.mmap(self.source, end - self._freed, offset=self._freed) as old:
                old.madvise(mmap.MADV_REMOVE)
            self._freed = end


class Copier:
    """Copies the spools that ``find`` gives, in a thread: the file server may be slow."""

    def __init__(self, find: Callable[[], Iterable[Spool]]) -> None:
        self._find, self._is_over = find, threading.Event()
        self._thread = threading.Thread(target=self._run, name="oarnight-logs", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        is_over, period, printed = False, _PERIOD, 0
        while not is_over:
            is_over = self._is_over.wait(period)
            spools = list(self._find())
            before, printed = printed, sum(spool.size for spool in spools)
            period = _PERIOD if printed != before else min(period * 1.1, _LONGEST_PERIOD)
            for spool in spools:
                spool.copy(is_over)

    def close(self, patience: float = 10) -> None:
        self._is_over.set()
        self._thread.join(patience)
