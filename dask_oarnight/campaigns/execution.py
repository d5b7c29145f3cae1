"""Runs one process for a task: with its own output, its share of the node, and its part in the clean stop."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from distributed import get_worker

from dask_oarnight import machine_faults, processes
from dask_oarnight.campaigns import guard
from dask_oarnight.errors import OARNightError
from dask_oarnight.freezing import view
from dask_oarnight.gpus import CORES, THREAD_POOLS
from dask_oarnight.night.context import Session, session
from dask_oarnight.night.inspection import memory
from dask_oarnight.runs import files
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.transport import messages

# When a whole job is killed, its processes go one by one. One that goes first has not failed.
_KILL_SPREAD = 2
# PyTorch follows an error with three lines of advice.
_LINES_OF_AN_ERROR = 5


class CommandFailed(OARNightError):
    """Raised in the task, so that other nodes try it if the machine is at fault."""

    is_machines_fault = False


def own_session() -> Session:
    if own := session():
        return own
    raise OARNightError(
        "A campaign runs only inside its job. Book it with 'oarnight sweep' or 'oarnight sacred'."
    )


def own_node() -> str:
    return node_of(get_worker().name)


class _OrphanKiller:
    """The worker's end of ``guard.py``."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with self._lock, view.suspended():
            if not self._process or self._process.poll() is not None:
                command = [sys.executable, "-I", "-S", guard.__file__]
                self._process = subprocess.Popen(command, 0, stdin=subprocess.PIPE, start_new_session=True)

    def tell(self, sign: bytes, leader: int) -> None:
        with self._lock, suppress(OSError):  # If it has died, the next command starts another.
            assert self._process
            assert self._process.stdin
            self._process.stdin.write(b"%b%d\n" % (sign, leader))


_orphan_killer = _OrphanKiller()


@dataclass(frozen=True)
class TryResult:
    """How one try ended."""

    # Negative for a signal, as in subprocess.
    code: int
    duration: float
    # Whatever its status, a process that was told to stop has not finished.
    stopped: bool
    timed_out: bool = False
    is_out_of_memory: bool = False

    @property
    def exit_code(self) -> int:
        return processes.shell_status(self.code)

    def failure(self, output: str) -> CommandFailed:
        last_words = files.tail(Path(f"{output}.err"), 1)[-200:]
        ending = "ran longer than task_timeout" if self.timed_out else processes.how_it_ended(self.code)
        ending = "was killed for lack of memory" if self.is_out_of_memory else ending
        failure = CommandFailed(f"{ending} on {own_node()}: {last_words}".removesuffix(": "))
        said = files.tail(Path(f"{output}.err"), _LINES_OF_AN_ERROR)
        failure.is_machines_fault = not self.timed_out and machine_faults.in_ending(self.code, said)
        return failure


class Execution:
    """One try. With ``strays``, the stop also reaches the children that have left the process's session."""

    def __init__(self, strays: bool) -> None:
        self._own, self._strays = own_session(), strays
        self._lock = threading.Lock()
        self._told = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._sessions: set[int] = set()
        self._own.add_callback(self._stop)

    @property
    def too_late(self) -> bool:
        return self._told.is_set()

    def _stop(self) -> None:
        with self._lock:
            self._told.set()
            pid = self._process.pid if self._process else None
            if pid and pid in processes.live_members([pid]):
                self._sessions.add(pid)
                if self._strays:
                    self._sessions |= processes.leaders_below(pid)
                for leader in self._sessions:
                    _orphan_killer.tell(b"+", leader)
                processes.signal_trees(self._sessions, signal.SIGTERM)

    def run(self, command: Sequence[str], output: str, variables: Mapping[str, str]) -> TryResult:
        """``output`` is the path of its two files, without ``.out`` and ``.err``."""
        cores = str((self._own.folder.record.task_size or (1, 0))[0])
        # A worker holds these at 1, unless the user chose otherwise.
        pools = {name: cores for name in THREAD_POOLS if os.environ.get(name) == "1"}
        environment = {
            **os.environ,
            **pools,
            "OARNIGHT_NODE": own_node(),
            # A GPU worker already has its share.
            CORES: os.environ.get(CORES, cores),
            **variables,
        }
        _orphan_killer.start()
        with _fresh(f"{output}.out") as stdout, _fresh(f"{output}.err") as stderr, self._lock:
            if self.too_late:
                return TryResult(-signal.SIGTERM, 0, stopped=True)
            began, kills = time.monotonic(), memory.kills()
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=self._own.plan.directory,
                env=environment,
                start_new_session=True,
            )
            _orphan_killer.tell(b"+", process.pid)
        timed_out = self._overruns(process)
        code = process.wait()
        with self._lock:
            self._process, stopped = None, bool(self._sessions)
        # The shell dies at once, while its children may be saving their state.
        while stopped and processes.live_members(self._sessions):
            time.sleep(0.1)
        duration = round(time.monotonic() - began, 3)
        for leader in {process.pid, *self._sessions}:
            _orphan_killer.tell(b"-", leader)
        if not stopped and not timed_out and code in (-signal.SIGTERM, -signal.SIGKILL):
            stopped = self._told.wait(_KILL_SPREAD)
        if not stopped and not timed_out and (killed := memory.kill_of_child(code, kills)):
            words = f"Command {os.path.basename(output)}, on {own_node()}, {killed}"
            with suppress(OARNightError):  # The job is ending.
                self._own.tell(messages.OutOfMemory(words))
            return TryResult(code, duration, stopped, is_out_of_memory=True)
        return TryResult(code, duration, stopped, timed_out)

    def _overruns(self, process: "subprocess.Popen[bytes]") -> bool:
        """Wait for the process, and kill it with all that it has started if it passes ``task_timeout``."""
        try:
            process.wait(self._own.folder.request.task_timeout or None)
        except subprocess.TimeoutExpired:
            processes.signal_trees({process.pid, *processes.leaders_below(process.pid)}, signal.SIGKILL)
            return True
        return False


def _fresh(path: str) -> BinaryIO:
    """A new file. What the try before wrote there is moved aside."""
    try:
        return open(path, "xb", 0)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except FileExistsError:
        # Opened, since NFS may answer a stat with the size that it saw earlier.
        with open(path, "rb") as earlier:
            if earlier.read(1):
                os.replace(path, f"{path}.previous")
    return open(path, "wb", 0)
