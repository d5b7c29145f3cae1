"""Wraps Python's functions for files, so that they read through the view and mark what they change.

Nearly always a wrapper just calls the function. Compiled code has the observer library instead.
"""

import builtins
import functools
import io
import os
import posix
import shutil
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from dask_oarnight import observer
from dask_oarnight.freezing import view
from dask_oarnight.freezing.view import View
from dask_oarnight.freezing.write_log import FOLDER, dated, with_real_parent

Call = Callable[..., Any]
# Given the view, the function and its arguments: what to call instead, if anything.
Rule = Callable[..., Call | None]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_ANEW = os.O_TRUNC | os.O_EXCL
# They list each folder of sys.path, which says nothing of what a task computes.
_SEARCH_FOR_PACKAGES = ("importlib.metadata", "importlib_metadata", "pkg_resources")
_KEEP_THE_ORIGINALS = ("posix", "_io", __name__)
# Classes that took their own reference to a function as they were imported, in some versions of Python.
_HOLDERS = (("pathlib", "_NormalAccessor"), ("glob", "_StringGlobber"))
# Each is told of a path that is about to be written anew (true), or appended to (false).
write_listeners: list[Callable[[str, bool], None]] = []


class Wrapper:
    """Stands for a function of ``os``, ``io`` or ``shutil``. Like a built-in one, it never becomes a method."""

    __wrapped__: Call

    def __init__(self, function: Call, rule: Rule) -> None:
        functools.update_wrapper(self, function)
        self._rule = rule
        self.__module__ = {"posix": "os", "_io": "io"}.get(function.__module__, function.__module__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, thread = self.__wrapped__, view.thread
        if view.current and not thread.is_suspended:
            try:
                thread.is_suspended = True
                observer.hush(1)
                call = self._rule(view.current, call, *args, **kwargs) or call
            except Exception:  # The function itself says what is wrong with its arguments.
                pass
            finally:
                observer.hush(-1)
                thread.is_suspended = False
        # A thread of asyncio's or of zarr's is handed the context of the task that it works for.
        tag = observer.context_tag.get()
        before = tag and observer.set_tag(tag)
        # The view knows more than the observer's table, and has had its say.
        observer.hush(observer.AS_GIVEN)
        try:
            return call(*args, **kwargs)
        except OSError as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        finally:
            observer.hush(-observer.AS_GIVEN)
            if tag:
                observer.set_tag(before)

    def __reduce__(self) -> str:
        return self.__wrapped__.__name__

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _text(path: Any, directory: int | None = None) -> str:
    """Raises for a descriptor, which needs no rule."""
    text = os.fsdecode(path)
    return text if directory is None else os.path.join(os.readlink(f"/proc/self/fd/{directory}"), text)


def _on(function: Call, other: str, given: Any) -> Call:
    """The function, on another path than its first argument."""

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs.pop("path", None)
        try:
            return function(other, *args[1:], **kwargs)
        except OSError as error:
            error.filename = os.fspath(given)
            raise

    return call


def _look(
    seen: View, function: Call, path: Any, *_: Any, dir_fd: int | None = None, **options: Any
) -> Call | None:
    text = _text(path, dir_fd)
    if function.__name__ == "lstat" or options.get("follow_symlinks") is False:
        other = seen.instead_of(text)
        other = None if other and os.path.islink(text) else other
    else:
        other = seen.instead_of(text, follow=True)
    return _on(function, other, path) if other else None


def _read(seen: View, function: Call, path: Any, dir_fd: int | None = None) -> Call | None:
    other = seen.instead_of(_text(path, dir_fd), follow=True, is_opened=True)
    # Through a folder's descriptor, the copies in it could be removed.
    return _on(function, other, path) if other and not os.path.isdir(other) else None


def _open(seen: View, function: Call, file: Any, mode: str = "r", *more: Any, **options: Any) -> Call | None:
    if options.get("opener") or len(more) > 5:  # It calls os.open, on a path of its choice.
        return None
    if not set(mode).isdisjoint("wax+"):
        _before_write(seen, _text(file), is_new="x" in mode)
        if "r" not in mode:
            _tell_listeners(_text(file), is_anew="a" not in mode)
        return None
    opener = _read(seen, _descriptor, file)
    # With an opener, the file keeps the name that the caller gave.
    return (lambda *args, **kwargs: function(*args, **kwargs | {"opener": opener})) if opener else None


_descriptor = os.open


def _os_open(seen: View, function: Call, path: Any, flags: int, *_: Any, **options: Any) -> Call | None:
    if not flags & _WRITING:
        return _read(seen, function, path, options.get("dir_fd"))
    text = _text(path, options.get("dir_fd"))
    _before_write(seen, text, is_new=bool(flags & os.O_EXCL))
    if flags & (_ANEW | os.O_APPEND):
        _tell_listeners(text, is_anew=bool(flags & _ANEW))
    return None


def _truncate(seen: View, function: Call, path: Any, *_: Any, **__: Any) -> None:
    _before_write(seen, _text(path))


def _remove(seen: View, function: Call, path: Any, *_: Any, dir_fd: int | None = None, **__: Any) -> None:
    _before_change(seen, _text(path, dir_fd), takes_folders=function.__name__ == "rmtree")


def _put(seen: View, function: Call, src: Any, dst: Any, *_: Any, **options: Any) -> None:
    """Renaming, and making a link."""
    is_folder = False
    if function.__name__ in ("rename", "replace"):
        source = _text(src, options.get("src_dir_fd"))
        _before_change(seen, source, takes_folders=True, is_draft=True)
        is_folder = os.path.isdir(source)
    target = _text(dst, options.get("dst_dir_fd", options.get("dir_fd")))
    _before_change(seen, target, is_folder)
    _tell_listeners(target, is_anew=True)


def _tell_listeners(path: str, is_anew: bool) -> None:
    for listener in write_listeners:
        listener(path, is_anew)


def _make_folder(
    seen: View, function: Call, path: Any, *_: Any, dir_fd: int | None = None, **__: Any
) -> None:
    if not os.path.lexists(folder := _text(path, dir_fd).rstrip(os.sep)):
        _before_change(seen, folder, is_new=True)


def _put_back(seen: View, name: str | None, with_content: bool = False) -> None:
    """The script has been shown what a person removed, so it must be able to change that too."""
    if name and not os.path.lexists(name) and seen.is_changed_by_a_person(name):
        os.makedirs(name if name in seen.folders else os.path.dirname(name), exist_ok=True)
        if name in seen.files:
            shutil.copy2(seen.tree + name, name)
    for entry in seen.folders.get(str(name), ()) if with_content else ():
        _put_back(seen, f"{name}/{entry}", with_content)


def _before_write(seen: View, path: str, is_new: bool = False) -> None:
    """Writing goes through a link."""
    for spelling in (path, os.path.realpath(path)) if os.path.islink(path) else (path,):
        _before_change(seen, spelling, is_new=is_new)


def _before_change(
    seen: View, path: str, takes_folders: bool = False, is_draft: bool = False, is_new: bool = False
) -> None:
    """``is_draft``: it is most likely a file that was made a moment ago, to be renamed."""
    name = seen.name_of(path)
    if os.path.islink(path) and name not in (os.path.abspath(path), with_real_parent(path)):
        name = None
    is_booked = name in seen.files or name in seen.folders
    if is_booked and not is_new:
        _put_back(seen, name, takes_folders)
    else:
        _put_back(seen, seen.name_of(os.path.dirname(path)))
    exists, is_folder = os.path.lexists(path), os.path.isdir(path)
    if is_folder and not takes_folders:
        return
    is_stored = is_folder or (not is_draft and os.path.isfile(path))
    if not name and not is_stored:  # A file that is not there yet is frozen by no other run.
        return
    before = FOLDER if is_folder or (takes_folders and not exists) else dated(view.date_of(path))
    if name:
        seen.log.mark(name, before)
    if is_stored and not os.path.abspath(path).startswith(os.environ.get("OARNIGHT_SCRATCH", "\0")):
        seen.log.mark_for_others(with_real_parent(path), before)


def _list(seen: View, function: Call, path: Any = None) -> Call | None:
    if str(sys._getframe(2).f_globals.get("__name__")).startswith(_SEARCH_FOR_PACKAGES):
        return observer.hushed(function)
    given = os.curdir if path is None else os.fspath(path)
    name = seen.name_of(os.fsdecode(given), follow=True)
    if not name:
        return None
    added, removed = seen.corrections(name)
    if not added and not removed and os.path.isdir(given):
        return None
    entries = [entry for entry in _entries(seen.tree + name) if entry.name in removed] if removed else []
    if os.path.isdir(name) or not removed:
        entries += [entry for entry in _entries(name) if entry.name not in added]
    listed = [_Entry(entry, given) for entry in entries]

    def call(*_: Any, **__: Any) -> Any:
        with suppress(OSError):  # Only so that the observer sees a listing.
            posix.scandir(given).close()
        return _Listing(listed) if function.__name__ == "scandir" else [entry.name for entry in listed]

    return call


def _entries(folder: str) -> "list[os.DirEntry[str]]":
    return list(os.scandir(folder))


class _Entry:
    """An ``os.DirEntry``, under the path that the caller knows."""

    def __init__(self, entry: "os.DirEntry[str]", folder: Any) -> None:
        self.name = os.fsencode(entry.name) if isinstance(folder, bytes) else entry.name
        self._entry, self.path = entry, os.path.join(folder, self.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> Any:
        return self.path


class _Listing(Iterator[_Entry]):
    """What ``os.scandir`` returns."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __exit__ = close


@functools.cache
def install() -> None:
    """For the whole process, for good."""
    rules: dict[Any, Rule] = {
        builtins.open: _open,
        io.open_code: _read,
        os.open: _os_open,
        os.truncate: _truncate,
        os.mkdir: _make_folder,
        **dict.fromkeys([os.stat, os.lstat, os.access], _look),
        # shutil copies these with a file, on the systems that have them.
        **{getattr(os, name): _look for name in ("listxattr", "getxattr") if hasattr(os, name)},
        **dict.fromkeys([os.listdir, os.scandir], _list),
        **dict.fromkeys([os.remove, os.unlink, shutil.rmtree], _remove),
        **dict.fromkeys([os.rename, os.replace, os.link, os.symlink], _put),
    }
    wrappers = {id(function): Wrapper(function, rule) for function, rule in rules.items()}
    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        able.update([wrappers[id(function)] for function in able if id(function) in wrappers])
    _replace_everywhere(wrappers)


def _replace_everywhere(wrappers: dict[int, Wrapper]) -> None:
    """Modules that are already loaded may hold the functions under names of their own."""
    namespaces = [
        # Any ordinary access would load a lazy module.
        object.__getattribute__(module, "__dict__")
        for name, module in sys.modules.copy().items()
        if issubclass(type(module), types.ModuleType) and name not in _KEEP_THE_ORIGINALS
    ]
    with suppress(KeyError, AttributeError):  # NumPy is not loaded yet, and will take the wrapper.
        namespaces.append(sys.modules["numpy.lib._datasource"]._file_openers._file_openers)
    for namespace in namespaces:
        if not wrappers.keys().isdisjoint(map(id, namespace.copy().values())):
            namespace.update(
                {name: wrappers.get(id(value), value) for name, value in namespace.copy().items()}
            )
    for module_name, class_name in _HOLDERS:
        holder = getattr(sys.modules.get(module_name), class_name, None)
        for name in list(vars(holder)) if holder else ():
            if wrapper := wrappers.get(id(getattr(holder, name))):
                setattr(holder, name, wrapper)
