"""Sorts the observer's records by the call that caused them.

A thread's records bear its call's tag, and a child belongs to the call that started it. Any other record is
charged to every call that is running, or else to ``outside``.
"""

import ctypes
import os
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import count

import psutil

from dask_oarnight import observer
from dask_oarnight.observer.records import ABSENT, Kind, Record, Ring
from dask_oarnight.saving.dependencies import stamps
from dask_oarnight.saving.dependencies.stored import Dependencies

_OUTSIDE_TAG = 1
_PERIOD = 0.1
# Only so that a script that walks a whole file system does not fill the memory.
_MOST_FILES = 2_000_000
LEAVES_A_PROCESS = "it leaves a process running"
_TOO_MANY = "it touches files faster, or more of them, than can be recorded"
# The C library, and GPUs' drivers, talk to these for any program.
_SYSTEM_SOCKETS = (
    "/var/run/nscd/",
    "/run/nscd/",
    "/run/systemd/",
    "/run/uuidd/",
    "/var/run/uuidd/",
    "/var/lib/sss/",
    "/dev/log",
    "@cuda-",
    "@nvidia",
)


class Touch:
    """What a call did with one path. ``first`` has the state in which it found it."""

    __slots__ = ("_before_probe", "_last", "first", "is_shared", "kinds", "last_read")

    def __init__(self, first: Record) -> None:
        self.first = first
        # A bit for each kind.
        self.kinds = self._before_probe = self._last = 0
        # Also if it had written the file itself.
        self.last_read: Record | None = None
        # It may have been another call's doing.
        self.is_shared = True

    def add(self, kind: int) -> None:
        """Before they empty a file, netCDF opens it to read and HDF5 to update. Neither uses its content."""
        if kind == Kind.READ or (kind == Kind.UPDATE and self._last != Kind.READ):
            self._before_probe = self.kinds
        elif kind == Kind.CREATE and self._last == Kind.UPDATE:
            self.kinds = self._before_probe
        self._last = kind
        # To read what it has written itself is no dependency.
        if kind not in (Kind.READ, Kind.UPDATE) or not self.has(Kind.CREATE, Kind.REPLACE):
            self.kinds |= 1 << kind

    def has(self, *kinds: int) -> bool:
        return any(self.kinds >> kind & 1 for kind in kinds)


class Watch:
    """What one call did. Used as a context manager around the call."""

    def __init__(self) -> None:
        self.files: dict[str, Touch] = {}
        # For each folder that was listed, the first record from each process.
        self.listed: dict[str, dict[int, Record]] = {}
        self.moved_folders: set[str] = set()
        # The inodes of this process's sockets that it connected.
        self.sockets: set[int] = set()
        self.children: set[int] = set()
        self.programs: set[str] = set()
        self.used_relative_path = False
        # Something that went unseen. No result can be trusted then.
        self.blindness: str | None = None
        # Something that it did, outside any checkpointed call, that cannot be checked later.
        self.effect: str | None = None
        # Those of the checkpointed calls within it.
        self.inner: list[Dependencies] = []
        # How often it read each variable: in any code, and in the user's.
        self.variables: Counter[str] = Counter()
        self.users_variables: Counter[str] = Counter()
        self.own_variables: set[str] = set()
        self.environment_copies = 0
        self.has_set_variable = self.has_derived_variable = False
        # The calls that are waiting for it, outermost first, and itself.
        self.chain: tuple[Watch, ...] = (self,)

    def __enter__(self) -> "Watch":
        self._tag = os.getpid() << 40 | next(_numbers)
        self.chain = (*current(), self)
        with lock:
            if sorter := _sorter():
                sorter.drain()
            else:
                self.blindness = why_blind
            _active[self._tag] = self
        self._before = observer.set_tag(self._tag), observer.context_tag.set(self._tag)
        return self

    def __exit__(self, *_: object) -> None:
        if observer.library:
            observer.library.observer_report_libraries()
        observer.set_tag(self._before[0])
        observer.context_tag.reset(self._before[1])
        with lock:
            if sorter := _sorter():
                sorter.drain()
                sorter.close(self)
            _active.pop(self._tag, None)

    def add_file(self, record: Record, is_shared: bool) -> None:
        path = record.path
        if "/." in path or "//" in path or path.endswith("/"):
            path = _normal(path)
        self.used_relative_path |= bool(record.is_relative)
        if record.kind == Kind.LIST:
            self.listed.setdefault(path, {}).setdefault(record.pid, record)
            return
        touch = self.files.get(path)
        if touch is None:
            if len(self.files) == _MOST_FILES:
                self.blindness = _TOO_MANY
                return
            touch = self.files[path] = Touch(record)
        elif touch.kinds == 1 << Kind.LOOK and record.kind == Kind.READ and touch.first.size != ABSENT:
            touch.first = record  # NFS answers a look from memory, and an open from the server.
        if record.kind == Kind.REPLACE and record.number:
            self.moved_folders.add(path)
        touch.add(record.kind)
        if record.kind in (Kind.READ, Kind.UPDATE):
            touch.last_read = record
        touch.is_shared &= is_shared


def _normal(path: str) -> str:
    """After a link, ".." does not lead where the spelling suggests."""
    before, dots, rest = f"{path}/".rpartition("/../")
    start = observer.hushed(os.path.realpath)(before + dots) if dots else ""
    return os.path.normpath(f"{start}/{rest}".replace("//", "/"))


@observer.hushed
def is_at_work(pid: int) -> bool:
    """Python's helper for shared memory and semaphores only waits."""
    try:
        process = psutil.Process(pid)
        status, words = process.status(), process.cmdline()
    except psutil.Error:
        return False
    return status != psutil.STATUS_ZOMBIE and "resource_tracker" not in " ".join(words)


Owners = tuple[Watch, ...]


@dataclass
class _Start:
    """A program that has been started, and has not reported yet."""

    program: str
    owners: Owners
    parent: int = 0
    tag: int = 0
    # Of its command line, if it is a shell.
    checksum: int = 0


class _Sorter:
    """Call its methods with the lock held."""

    def __init__(self) -> None:
        self._ring, self._pid = Ring(), os.getpid()
        self._owners: dict[int, Owners] = {}
        self._awaited: dict[int, _Start] = {}
        # Those whose id is not known yet, and the ids that have reported unawaited.
        self._spawning: list[_Start] = []
        self._early: set[int] = set()
        self._has_thread = False

    def drain(self) -> None:
        if self._ring.has_news():
            for record in self._ring.take():
                self._sort(record)
            for watch in (_active.values() or [outside]) if self._ring.has_lost_records() else ():
                watch.blindness = _TOO_MANY

    def keep_draining(self) -> None:
        if not self._has_thread:
            self._has_thread = True
            threading.Thread(target=self._drain_forever, name="oarnight-observer", daemon=True).start()

    def _drain_forever(self) -> None:
        never = threading.Event()
        # Unlike time.sleep, no program replaces it.
        while not never.wait(_PERIOD):
            with lock:
                self.drain()

    def _known_owners(self, record: Record) -> Owners:
        if watch := _active.get(record.tag):
            return watch.chain
        if record.tag == _OUTSIDE_TAG and record.pid == self._pid:
            return (outside,)
        return self._owners.get(record.pid) or self._owners.get(record.parent, ())

    def _sort(self, record: Record) -> None:
        if record.kind in (Kind.HELLO, Kind.FORK):
            self._welcome(record)
        known = self._known_owners(record)
        owners = known or tuple(_active.values()) or (outside,)
        if record.kind <= Kind.MAKE_FOLDER:
            if record.kind == Kind.UPDATE and record.pid == self._pid:
                stamps.may_be_locked.add(os.path.basename(record.path))
            is_shared = len(owners) > len(owners[-1].chain)
            for watch in owners:
                watch.add_file(record, is_shared)
        elif record.kind == Kind.CONNECT:
            self._connected(record, owners)
        elif record.kind == Kind.UNKNOWN:
            for watch in owners:
                watch.blindness = f"it uses {record.path}, which cannot be followed"
        elif record.kind == Kind.PYTHON_READY:
            # So far it has only searched for modules.
            for records in (records for watch in owners for records in watch.listed.values()):
                records.pop(record.pid, None)
        else:
            self._follow_program(record, owners)

    def _connected(self, record: Record, owners: Owners) -> None:
        if record.path.startswith(_SYSTEM_SOCKETS) or "nvidia" in record.path:
            return
        # A checkpointed call vouches for it to those that wait for it.
        vouched = {outer for watch in owners for outer in watch.chain[:-1]}
        for watch in set(owners) - vouched:
            watch.effect = watch.effect or "it connects to something"
            if record.pid == self._pid:
                watch.sockets.add(record.modified)

    def _welcome(self, record: Record) -> None:
        """A new process, or a new program in one."""
        if record.kind == Kind.FORK:
            self._owners.pop(record.pid, None)
            is_outside = record.tag == _OUTSIDE_TAG
            self._adopt(record.pid, () if is_outside else self._known_owners(record) or running())
        elif start := self._awaited.pop(record.pid, None):
            self._adopt(record.pid, start.owners)
        else:
            self._adopt(record.pid, self._spawner_of(record))

    def _spawner_of(self, hello: Record) -> Owners:
        siblings = [start for start in self._spawning if start.parent == hello.parent]
        shells = [start for start in siblings if start.checksum == hello.number]
        owners = tuple(dict.fromkeys(watch for start in shells or siblings for watch in start.owners))
        if shells:
            self._spawning.remove(shells[0])
            # Which of several equal command lines it runs cannot be told.
            for start in shells:
                start.owners = owners
        elif siblings:
            self._early.add(hello.pid)
        return owners

    def _adopt(self, pid: int, owners: Owners) -> None:
        """A child that no call started, such as a pool's, may work for any."""
        owners = tuple(watch for watch in owners if watch is not outside)
        if owners:
            self._owners[pid] = owners
        for watch in owners:
            watch.children.add(pid)

    def _follow_program(self, record: Record, owners: Owners) -> None:
        if record.kind == Kind.HELLO:
            for watch in owners:
                watch.programs.add(record.path)
                watch.add_file(record._replace(kind=Kind.READ), is_shared=False)
        elif record.kind == Kind.EXEC:
            self._awaited[record.pid] = _Start(record.path, owners)
        elif record.kind == Kind.EXEC_FAILED:
            self._awaited.pop(record.pid, None)
        elif record.kind == Kind.SPAWNING:
            self._spawning.append(_Start(record.path, owners, record.pid, record.tag, record.number))
        elif record.kind == Kind.SPAWNED:
            own = (record.path, record.pid, record.tag, 0)
            for start in [s for s in self._spawning if (s.program, s.parent, s.tag, s.checksum) == own][:1]:
                self._spawning.remove(start)
            if record.number in self._early:
                self._early.remove(record.number)
                self._adopt(record.number, owners)
            elif record.number:
                self._awaited[record.number] = _Start(record.path, owners)

    def hand_over(self, taken: Watch) -> None:
        """That a child of no call went unseen spoils nothing."""
        blindness = taken.blindness
        self.close(taken)
        taken.blindness = blindness

    def close(self, watch: Watch) -> None:
        """A child that lives on is no call's from now on."""
        starting = {pid for pid, start in self._awaited.items() if watch in start.owners and is_at_work(pid)}
        for start in (*self._awaited.values(), *self._spawning):
            program = os.path.basename(start.program)
            # ctypes asks it for the system's libraries, as many packages are imported.
            if watch in start.owners and program != "ldconfig":
                watch.blindness = f"it starts {program}, which is static, setuid, or has lost LD_PRELOAD"
            start.owners = tuple(other for other in start.owners if other is not watch)
        if starting:  # It may only have had no time to report.
            watch.blindness = LEAVES_A_PROCESS
        self._awaited = {pid: start for pid, start in self._awaited.items() if start.owners}
        self._spawning = [start for start in self._spawning if start.owners]
        for pid in watch.children:
            others = tuple(other for other in self._owners.pop(pid, ()) if other is not watch)
            if others:
                self._owners[pid] = others


# Also guards all that the process remembers between calls, so that a fork gets it whole.
lock = threading.RLock()
# What was done in no call, since it was last taken.
outside = Watch()
why_blind = "the observer library is not loaded"
_active: dict[int, Watch] = {}
_numbers = count(1)
_sorters: dict[int, _Sorter | None] = {}


def _sorter(with_thread: bool = True) -> _Sorter | None:
    global why_blind
    pid = os.getpid()
    if pid not in _sorters:
        try:
            _sorters[pid] = _Sorter()
        except OSError as error:
            _sorters[pid], why_blind = None, str(error)
    sorter = _sorters[pid]
    if sorter and with_thread:
        sorter.keep_draining()
    return sorter


def begin() -> bool:
    """From now on, all is seen; and this thread works for no call unless it makes one. False if nothing can be."""
    with lock:
        is_new = os.getpid() not in _sorters
        if not _sorter(with_thread=False):
            return False
    if is_new and not current():
        observer.set_tag(_OUTSIDE_TAG)
    _report_loads()
    return True


@cache
def _report_loads() -> None:
    """A fork that leaves through ``os._exit`` would never report what it has loaded with ctypes."""
    stock = vars(ctypes)["_dlopen"]

    def load(*args: object) -> object:
        handle = stock(*args)
        observer.library.observer_report_libraries()
        return handle

    vars(ctypes)["_dlopen"] = load


def catch_up() -> None:
    with lock:
        if sorter := _sorter():
            sorter.drain()


def take_outside() -> Watch | None:
    """None if nothing was done."""
    global outside
    with lock:
        catch_up()
        if not (outside.files or outside.listed or outside.sockets or outside.blindness):
            return None
        taken, outside = outside, Watch()
        if sorter := _sorter():
            sorter.hand_over(taken)
        return taken


def current() -> Owners:
    """The calls that this code runs under, outermost first."""
    watch = _active.get(observer.context_tag.get())
    return watch.chain if watch else ()


def concerned() -> Owners:
    """As ``current``; but a thread that no call started may work for any."""
    if not _active:
        return ()
    if own := current():
        return own
    tag = observer.set_tag(0)
    observer.set_tag(tag)
    return () if tag == _OUTSIDE_TAG else running()


def running() -> Owners:
    return tuple(_active.copy().values())


def note_effect(effect: str, even_if_vouched: bool = False) -> None:
    """The running task must not be skipped by ``autosave``, unless a checkpointed call around this point vouches."""
    for watch in concerned() if even_if_vouched or not current() else current()[-1:]:
        watch.effect = watch.effect or effect


def _before_fork() -> None:
    lock.acquire()
    with suppress(KeyError, AttributeError):  # This process has not begun.
        _sorters[os.getpid()].drain()  # type: ignore[union-attr]


def _in_fork() -> None:
    _active.clear()
    lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(before=_before_fork, after_in_parent=lock.release, after_in_child=_in_fork)
