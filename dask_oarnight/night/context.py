"""``current_run()``: what the script and its tasks can know about the run, and ask of it."""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from dask_oarnight.errors import OARNightError
from dask_oarnight.freezing import view
from dask_oarnight.gpus import driver
from dask_oarnight.night.common import process
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.runs import cells, files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.recorded import Recorder
from dask_oarnight.runs.worker_names import node_of
from dask_oarnight.saving.dependencies import watching
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import BlockingLink

logger = logging.getLogger("dask_oarnight")

Expected = TypeVar("Expected", bound=messages.Answer)
Callback = TypeVar("Callback", bound=Callable[[], object])
# Asking the supervisor would slow a shorter call, which relies on having heard the order to stop.
_WORTH_ASKING = 0.1


class Session:
    """This process's part in the run."""

    def __init__(self) -> None:
        self.folder = RunFolder(os.environ[process.RUN])
        self.attempt = int(os.environ[process.ATTEMPT])
        self.plan = Plan.read(self.folder, self.attempt)
        self.deadline = self.plan.deadline
        self.stopping = False
        # A worker replaces these: there, a callback belongs to a task and lasts as long as it runs.
        # If it cannot tell which tasks are running, it gives None, and all callbacks are kept.
        self.current_owner: Callable[[], Hashable] = lambda: None
        self.live_owners: Callable[[], Collection[Hashable] | None] = lambda: [None]
        self.is_listening = self.is_worker = False
        self._has_asked = False
        self._listener: BlockingLink | None = None
        self._callbacks: dict[Hashable, list[Callable[[], object]]] = {}
        self._cut_short: set[Hashable] = set()
        self._noted: set[str] = set()
        self._lock = threading.Lock()
        command = os.environ.get("OARNIGHT_UID", "") if self.folder.record.campaign == "sweep" else ""
        rank = int(os.environ.get("RANK", 0)) if self.folder.request.ranks_per_node else 0
        self._recorder = Recorder(self.folder, self.attempt, self.plan.code_version, command, rank)

    @cached_property
    def job_id(self) -> str:
        with view.suspended():
            return str(self.folder.history().attempt(self.attempt).job_id)

    def tell(self, message: messages.Message) -> None:
        """Returns once the supervisor has dealt with it."""
        self._ask(message, messages.Answer)

    def roster(self) -> messages.Roster:
        """Waits until the nodes are at work."""
        return self._ask(messages.AskRoster(), messages.Roster)

    def _ask(self, question: messages.Message, expected: type[Expected]) -> Expected:
        try:
            link = BlockingLink(self.plan.supervisor, self.folder.certificate)
            link.send(question)
            (answer,) = link.receive_all(expected)
        except (OSError, ValueError) as error:
            raise OARNightError(
                f"The run's supervisor does not answer ({error}). The job is ending."
            ) from None
        assert isinstance(answer, expected)
        return answer

    def note(self, words: str) -> None:
        """Leave a warning in the run's status."""
        if words not in self._noted:
            self._noted.add(words)
            logger.warning("%s", words)
            with suppress(OARNightError):  # The job is ending, and the log has it.
                self.tell(messages.AddNote(words))

    def record(self, values: Mapping[str, object]) -> None:
        """Nothing here raises: a night's work would be lost for one cell."""
        kept = {}
        for name, value in values.items():
            try:
                kept[name] = cells.plain(value)
            except cells.NotPlain:
                kept[name] = cells.cell(value)
                self.note(
                    f"record() kept only a description of {name!r} ({type(value).__name__}). "
                    f"Give it {cells.LIMITS}, and write anything else to a file."
                )
        try:
            with view.suspended():
                self._recorder.add(kept)
        except OSError as error:
            self.note(
                f"record() could not write in {self.folder}: {error.strerror}. Its next call tries again."
            )

    def add_callback(self, callback: Callable[[], object]) -> None:
        owner = self.current_owner()
        with self._lock:
            if not self.stopping:
                self._callbacks = self._live_callbacks()
                self._callbacks.setdefault(owner, []).append(callback)
                return
        self.interrupt("the stop had already begun")
        callback()

    def _live_callbacks(self) -> dict[Hashable, list[Callable[[], object]]]:
        live = self.live_owners()
        return {owner: own for owner, own in self._callbacks.items() if live is None or owner in live}

    def interrupt(self, reason: str) -> None:
        self._cut_short.add(self.current_owner())
        self._tell_ancestors()
        self.tell(messages.Interrupt(reason))

    def is_cut_short(self) -> bool:
        """Whether the caller was told to wrap up. What no task owns may be any task's helper thread."""
        return bool(self._cut_short) and not self._cut_short.isdisjoint((None, self.current_owner()))

    def may_be_partial(self, seconds: float, has_children: bool) -> bool:
        """Whether the clean stop may have touched the call that is ending, or anything that it waited for."""
        if self.is_cut_short():
            return True
        if _has_client() and self._is_stopping(seconds):
            return True
        may_have_mark = has_children or self.stopping or seconds > _WORTH_ASKING
        return may_have_mark and os.path.lexists(self._mark(os.getpid()))

    def gpu_error(self) -> str | None:
        """What has ruined this process's GPU context, if anything has. Asking AMD's driver would initialise it."""
        return driver.lasting_error(driver.NVIDIA) if self.folder.request.gpus else None

    def _is_stopping(self, seconds: float) -> bool:
        """Another node can hear of the stop, and return a partial result, before this one hears of it."""
        self.listen()
        if self.stopping:
            return True
        if self._has_asked and seconds < _WORTH_ASKING:
            return False
        try:
            if self._ask(messages.AskStopping(), messages.Stopping).stopping:
                return True
        except OARNightError:
            return True
        self._has_asked = True
        return False

    def _mark(self, pid: int) -> Path:
        return self.folder.cut_short(self.attempt) / f"{files.HOST}-{pid}"

    def _tell_ancestors(self) -> None:
        """A checkpointed call in one of them may be waiting for this process."""
        import psutil

        if not self.is_worker:
            with suppress(OSError, psutil.Error):  # The stop goes on, even on a full disk.
                self.folder.cut_short(self.attempt).mkdir(mode=0o700, exist_ok=True)
                for ancestor in psutil.Process().parents():
                    files.first_to_mark(self._mark(ancestor.pid))

    def begin_stop(self) -> list[Callable[[], object]]:
        """The callbacks that are due."""
        with self._lock:
            self.stopping, self.deadline = True, min(self.deadline, time.time())
            due = self._live_callbacks()
            self._cut_short.update(due)
            self._callbacks = {}
        if due:
            self._tell_ancestors()
        return [callback for callbacks in due.values() for callback in callbacks]

    def run_callback(self, callback: Callable[[], object]) -> None:
        try:
            callback()
        except BaseException as error:
            if not isinstance(error, SystemExit):
                logger.exception("An on_interrupt callback failed")
                self.note(f"An on_interrupt callback failed with {error!r}.")

    def listen(self) -> None:
        """Outside workers, a thread waits for the supervisor's order to stop."""
        with self._lock:
            already, self.is_listening = self.is_listening, True
        if not already:
            with suppress(OSError):  # With no supervisor, no order will come.
                link = BlockingLink(self.plan.supervisor, self.folder.certificate)
                link.send(messages.ListenerGreeting())
                self._listener = link
                threading.Thread(target=self._obey, args=(link,), name="oarnight-stop", daemon=True).start()

    def stop_listening(self) -> None:
        if self._listener:
            self._listener.hang_up()

    def _obey(self, link: BlockingLink) -> None:
        with suppress(OSError):  # The supervisor has gone.
            for _ in link.receive_all():
                callbacks = self.begin_stop()
                link.send(messages.Heard(len(callbacks)))
                for callback in callbacks:
                    self.run_callback(callback)
                link.send(messages.Drained())


def _has_client() -> bool:
    """Without one, a process cannot wait for tasks."""
    default_client = getattr(sys.modules.get("distributed"), "default_client", None)
    try:
        return bool(default_client and default_client())
    except ValueError:
        return False


_sessions: dict[int, Session] = {}


def session() -> Session | None:
    """None outside a run. A forked process gets one of its own."""
    pid = os.getpid()
    if found := _sessions.get(pid):
        return found
    return _sessions.setdefault(pid, Session()) if process.RUN in os.environ else None


@atexit.register
def _stop_listening() -> None:
    """OpenSSL frees its tables at exit, and a thread still inside it would crash a script that had finished."""
    if own := _sessions.get(os.getpid()):
        own.stop_listening()


def _note_use(name: str) -> None:
    watching.note_effect(f"it uses current_run().{name}")


class CurrentRun:
    """The run that this script or task belongs to."""

    def __init__(self, own: Session) -> None:
        self._session = own

    @property
    def id(self) -> str:
        """The run's id."""
        return self._session.folder.id

    @property
    def attempt(self) -> int:
        """The number of this attempt, from 1."""
        _note_use("attempt")
        return self._session.attempt

    @property
    def job_id(self) -> str:
        """The batch job's id."""
        _note_use("job_id")
        return self._session.job_id

    @property
    def commit(self) -> str | None:
        """The git commit that was booked, with ``-dirty`` if it had edits. None outside a repository."""
        _note_use("commit")
        with view.suspended():
            return self._session.folder.commit(self._session.plan.code_version)

    @property
    def deadline(self) -> datetime:
        """When the clean stop begins."""
        _note_use("deadline")
        return datetime.fromtimestamp(self._session.deadline, self._session.folder.zone)

    @property
    def time_left(self) -> timedelta:
        """Until the deadline; zero once the clean stop has begun."""
        _note_use("time_left")
        return timedelta(seconds=max(self._session.deadline - time.time(), 0))

    @property
    def nodes(self) -> list[str]:
        """The control node, then the others that are at work. Each name works in ``workers=``."""
        _note_use("nodes")
        plan, roster = self._session.plan, self._session.roster()
        at_work = set(map(node_of, roster.workers) if self._session.folder.request.dask else roster.nodes)
        # In a deploy job, the script runs on the frontend.
        first = [plan.control_node] if plan.control_node in plan.nodes else []
        return [*first, *(name for name in plan.nodes if name in at_work and name not in first)]

    @property
    def checkpoint_directory(self) -> Path:
        """Shared by all nodes, and kept across attempts."""
        _note_use("checkpoint_directory")
        return self._session.folder.checkpoint

    @property
    def scratch_directory(self) -> Path:
        """On this node's disk, and gone with the job."""
        _note_use("scratch_directory")
        return Path(os.environ[process.SCRATCH])

    def record(self, /, **values: object) -> None:
        """Keep plain values as the run's row in the table, at once. A later call adds to them or replaces them."""
        _note_use("record")
        self._session.record(values)

    def on_interrupt(self, callback: Callback) -> Callback:
        """Have ``callback()`` run, in another thread, when the clean stop begins.

        A task's callback is forgotten when the task ends. This method can be used as a decorator.
        """
        self._session.add_callback(callback)
        return callback

    def interrupt(self, reason: str) -> None:
        """Begin the clean stop now. The attempt ends as ``INTERRUPTED``, and can resume."""
        self._session.interrupt(str(reason)[:1000])

    def __reduce__(self) -> tuple[Any, ...]:
        # A task that refers to the script's object gets its own worker's.
        return _own_run, ()

    def __repr__(self) -> str:
        return f"<Current run {self.id}, attempt {self.attempt}, until {self.deadline:%Y-%m-%d %H:%M:%S}>"


class _InTransit:
    """Stands for the run in the scheduler, which unpickles each task and pickles it again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _own_run, ()


def _own_run() -> CurrentRun | _InTransit:
    return current_run() or _InTransit()


def current_run() -> CurrentRun | None:
    """The run that this script or task belongs to, or ``None`` outside a run."""
    if own := session():
        own.listen()
        return CurrentRun(own)
    return None
