"""OAR 3 runs a job's hook in its scheduler's own pass, so every user of the site waits for it."""

import os
import signal
from collections.abc import Sequence

from dask_oarnight import backends
from dask_oarnight.runs.folder import RunFolder

_TAGS = ("RUNNING", "END", "ERROR")
# The booker gives up by itself well before, unless a file server or a command hangs.
_LONGEST = 30 * 60


def let_the_batch_system_go(folder: RunFolder, arguments: Sequence[str]) -> None:
    """If it called, the caller ends here, and goes on in a process of its own. It passes a job, a name and a tag."""
    if len(arguments) < 3 or arguments[2] not in _TAGS:
        return
    backend = backends.load(folder.record.backend, folder.state_directory)
    if backend.hook_is_a_job or not backend.real_nodes:
        return
    has_left, tell = os.pipe()
    if os.fork():
        os.close(tell)
        os.read(has_left, 1)
        os._exit(0)
    os.setsid()
    # ssh waits for whoever holds these.
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(3):
        os.dup2(nothing, descriptor)
    for descriptor in (nothing, has_left, tell):
        os.close(descriptor)
    signal.alarm(_LONGEST)
