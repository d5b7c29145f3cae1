"""Sees the files that a call opens, lists, moves and removes, through Python's audit events.

Compiled code and child processes raise no such event: their files are found from the names that the call holds.
"""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from dask_oarnight.dask_internals import is_dask_thread
from dask_oarnight.freezing import file_hooks, view
from dask_oarnight.results import stamps
from dask_oarnight.results.places import Places, is_under
from dask_oarnight.results.receipt import Receipt
from dask_oarnight.results.stamps import Stamp

_WRITING = os.O_WRONLY | os.O_RDWR
_IMPORTING = (
    "dask_oarnight.freezing.import_hooks",
    "importlib._bootstrap",
    "_frozen_importlib",
    "importlib.metadata",
    "importlib_metadata",
    "zipimport",
)


class Watch:
    """What one call did. Used as a context manager around the call."""

    def __init__(self, places: Places) -> None:
        self._places = places
        # Each file as it was when first opened.
        self.read: dict[str, Stamp] = {}
        # For each file, whether it was there before.
        self.written: dict[str, bool] = {}
        # Those of them that were opened to be changed in place.
        self.edited: set[str] = set()
        # Each file's size when it was first opened.
        self.appended: dict[str, int] = {}
        self.made_folders: list[str] = []
        self.listed: dict[str, str] = {}
        # The words of the commands that it started.
        self.commands: list[str] = []
        # Those of the checkpointed calls within it.
        self.receipts: list[Receipt] = []
        # Something that it did, outside any checkpointed call, that no receipt can hold.
        self.effect: str | None = None
        self.has_children = False
        self.used_relative_path = False
        self.has_failed = False

    def __enter__(self) -> "Watch":
        _install()
        self._token = _current.set((*(_current.get() or ()), self))
        _active.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.discard(self)
        _current.reset(self._token)

    @property
    def saw_nothing(self) -> bool:
        return not (self.read or self.written or self.appended or self.listed or self.has_children)

    def _resolve(self, given: Any, directory: int | None = None) -> str | None:
        if isinstance(given, int) or directory not in (None, -1):
            return None
        name = os.fsdecode(given)
        # The booked copy stands for the live file.
        path = os.path.abspath(name.removeprefix(f"{self._places.code}/tree"))
        if not (self._places.can_matter(path) or is_under(path, self._places.scratch)):
            return None
        self.used_relative_path |= not os.path.isabs(name)
        return path

    def on_open(self, given: Any, mode: str | None, flags: int) -> None:
        if (path := self._resolve(given)) is None:
            return
        if flags & os.O_APPEND and not flags & (os.O_RDWR | os.O_TRUNC):
            self.appended.setdefault(path, max(stamps.dates(path).size, 0))
        elif flags & _WRITING:
            if not flags & os.O_TRUNC and path not in self.written and stamps.dates(path).is_file:
                self.edited.add(path)
            self.note_written(path)
        elif path not in self.read and path not in self.written and self._places.can_matter(path):
            self.read[path] = stamps.stamp(view.as_read(path))

    def note_written(self, path: str | None) -> None:
        if path is not None and path not in self.written:
            self.written[path] = os.path.lexists(path)

    def on_list(self, given: Any) -> None:
        path = self._resolve("." if given is None else given)
        if path is not None and path not in self.listed and self._places.can_matter(path):
            self.listed[path] = stamps.names_digest(path)

    def on_remove(self, given: Any, directory: int | None) -> None:
        self.note_written(self._resolve(given, directory))

    def on_mkdir(self, given: Any, mode: int, directory: int | None) -> None:
        path = self._resolve(given, directory)
        if path is not None and not os.path.lexists(path):
            self.made_folders.append(path)

    def on_truncate(self, given: Any, length: int) -> None:
        self.note_written(self._resolve(given))

    def on_rename(self, source: Any, target: Any, source_directory: int, target_directory: int) -> None:
        self.on_remove(source, source_directory)
        self.on_remove(target, target_directory)

    def on_link(self, source: Any, target: Any, *directories: int) -> None:
        self.on_remove(target, directories[-1])

    def on_command(self, program: Any, words: Any, *_: object) -> None:
        self.has_children = True
        for word in [words] if isinstance(words, str | bytes | os.PathLike) else words:
            self.commands += os.fsdecode(word).replace("=", " ").split()

    def on_shell(self, command: Any) -> None:
        self.on_command(None, command)

    def on_fork(self) -> None:
        self.has_children = True


_HANDLERS: dict[str, Callable[..., None]] = {
    "open": Watch.on_open,
    "os.listdir": Watch.on_list,
    "os.scandir": Watch.on_list,
    "os.mkdir": Watch.on_mkdir,
    "os.remove": Watch.on_remove,
    "os.truncate": Watch.on_truncate,
    "os.rename": Watch.on_rename,
    "os.link": Watch.on_link,
    "os.symlink": Watch.on_link,
    "subprocess.Popen": Watch.on_command,
    "os.posix_spawn": Watch.on_command,
    "os.system": Watch.on_shell,
    "os.fork": Watch.on_fork,
}
_EFFECTS = {
    **dict.fromkeys(("subprocess.Popen", "os.posix_spawn", "os.system", "os.fork"), "it starts a process"),
    **dict.fromkeys(("socket.connect", "socket.sendto"), "it uses the network"),
    "sqlite3.connect": "it uses SQLite",
    "shutil.rmtree": "it removes a folder",
}
_EVENTS = frozenset(_HANDLERS.keys() | _EFFECTS.keys())
# The calls that this code runs under, outermost first. None where no call started it.
_current: ContextVar[tuple[Watch, ...] | None] = ContextVar("oarnight_watches", default=None)
_active: set[Watch] = set()


def enclosing() -> tuple[Watch, ...]:
    """The calls that are waiting for the present one."""
    return _concerned() if _active else ()


def note_effect(effect: str, even_if_vouched: bool = False) -> None:
    """The running task must not be skipped by ``autosave``, unless a checkpointed call around this point vouches."""
    watches = enclosing()
    # A thread with no context may work for any call.
    is_for_all = even_if_vouched or _current.get() is None
    for watch in watches if is_for_all else watches[-1:]:
        watch.effect = watch.effect or effect


class Unwatched:
    """A context manager around our own use of files."""

    def __enter__(self) -> None:
        self._token = _current.set(())

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)


def _concerned() -> tuple[Watch, ...]:
    watches = _current.get()
    if watches is not None:
        return tuple(watch for watch in watches if watch in _active)
    thread = threading.current_thread()
    # Dask's own threads work for no call. Any other may have been started by any of those that are running.
    if thread is threading.main_thread() or is_dask_thread(thread):
        return ()
    return tuple(_active)


def _is_on_dasks_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return threading.current_thread() is threading.main_thread()


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _active or view.thread.is_suspended:
        return
    watches = _concerned()
    caller = sys._getframe().f_back
    while caller and caller.f_globals.get("__name__") == file_hooks.__name__:
        caller = caller.f_back
    # An import lists and reads folders of code, and happens only in the call that comes first.
    if not watches or (caller and str(caller.f_globals.get("__name__")).startswith(_IMPORTING)):
        return
    # On its event loop, Dask connects to its peers for the task.
    if event in _EFFECTS and not _is_on_dasks_loop():
        note_effect(_EFFECTS[event])
    with Unwatched():
        for watch in watches if event in _HANDLERS else ():
            try:
                _HANDLERS[event](watch, *arguments)
            except Exception:  # It would surface in the user's code.
                watch.has_failed = True


@cache
def _install() -> None:
    sys.addaudithook(_hook)
