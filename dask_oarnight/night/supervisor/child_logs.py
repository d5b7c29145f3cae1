"""The logs of the script and of the scheduler."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress

from dask_oarnight.night.common import logs
from dask_oarnight.night.common.logs import Copier, Spool
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder

_SHARES = {"script": logs.SCRIPT_SHARE, "scheduler": logs.SCHEDULER_SHARE}
# Logs get at most this share of the room that is free as the attempt starts.
_OF_FREE_ROOM = 0.25


class ChildLogs:
    """``limit`` is for all of the attempt's logs. ``note`` is called from another thread."""

    def __init__(self, folder: RunFolder, attempt: int, scratch: str, note: Callable[[str], None]) -> None:
        self.limit = folder.request.log_limit
        with suppress(OSError):  # The option then decides alone.
            self.limit = min(self.limit, int(max(shutil.disk_usage(folder.path).free * _OF_FREE_ROOM, 10**5)))
        places = [os.path.dirname(scratch), "/tmp", "/dev/shm", str(folder.attempt(attempt))]
        self.script, self.scheduler = (
            Spool(_nameless_file(places), folder.log(attempt, name), self.limit * share, note)
            for name, share in _SHARES.items()
        )
        self.close = Copier(lambda: (self.script, self.scheduler)).close


def _nameless_file(places: list[str]) -> int:
    """In the first place that has room. It goes with the job, however that ends."""
    for place in places:
        if place is places[-1] or not files.lack_of_room(place):
            with suppress(OSError), tempfile.TemporaryFile(dir=place) as file:
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
                return os.dup(file.fileno())
    return os.open(os.devnull, os.O_RDWR)
