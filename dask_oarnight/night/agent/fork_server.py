"""Starts ``multiprocessing``'s fork server as a fork of the agent, so that a node imports Dask once.

Python starts it through a private function, which is replaced for that one call. If a later Python has
another way, or if the server is killed, it starts as usual: in a new interpreter, with imports of its own.
"""

import importlib
import os
import re
import sys
import tempfile
import traceback
import types
from collections.abc import Collection, Sequence
from multiprocessing import forkserver, resource_tracker, util
from typing import NoReturn

from dask_oarnight.night.common import warning

_PRELOAD = "dask_oarnight.night.worker.forkserver_preload"
# Half a second that each worker would spend otherwise, and that a script without it should not.
_NEEDS_PANDAS = re.compile(rb"\b(pandas|dataframe|xarray)\b")
# The server's socket lies two levels below, and a socket's path holds about 100 bytes.
_LONGEST_SOCKET_FOLDER = 60
_SPAWN = "spawnv_passfds"


def open_descriptors() -> set[int]:
    # The listing had one of its own.
    return {int(name) for name in os.listdir("/dev/fd") if os.path.exists(f"/dev/fd/{name}")}


def start(script: bytes, private: Collection[int]) -> None:
    """Call it before any thread starts, with no event loop running. ``private`` descriptors stay the agent's."""
    resource_tracker.ensure_running()
    importlib.import_module(_PRELOAD)
    # The server imports pandas after the fork: the agent has no use for it, nor for its threads.
    forkserver.set_forkserver_preload([_PRELOAD, "pandas"] if _NEEDS_PANDAS.search(script) else [_PRELOAD])
    usual_folder, usual_spawn = tempfile.tempdir, getattr(util, _SPAWN, None)
    shared = open_descriptors() - set(private)

    def restore() -> None:
        tempfile.tempdir = usual_folder
        setattr(util, _SPAWN, usual_spawn)

    def fork(path: object, command: Sequence[str], passed: Collection[int]) -> int:
        # A resource tracker that has died is started again through the same function.
        if usual_spawn and not any(forkserver.__name__ in os.fsdecode(word) for word in command):
            return int(usual_spawn(path, command, passed))
        restore()
        unwanted = open_descriptors() - shared - set(passed)
        return os.fork() or _serve(command, unwanted)

    try:
        if len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_FOLDER:
            tempfile.tempdir = "/tmp"
        setattr(util, _SPAWN, fork)
        forkserver.ensure_running()
    finally:
        restore()


def _serve(command: Sequence[str], unwanted: Collection[int]) -> NoReturn:
    """As ``python -c`` would run that command."""
    try:
        for descriptor in unwanted:
            os.close(descriptor)
        # Its lock is held, and a task may want a fork server of its own.
        importlib.reload(forkserver)
        # Its death would pass for that of every worker.
        warning.outlive()
        code, *arguments = command[command.index("-c") + 1 :]
        sys.argv = ["-c", *arguments]
        main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
        exec(code, vars(main))
    except Exception:
        traceback.print_exc()
    finally:
        # Never back into the agent's code, nor its exit handlers.
        os._exit(0)
