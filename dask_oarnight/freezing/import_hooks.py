"""Has each frozen module run as it was booked, under its live path."""

import builtins
import copy
import functools
import os
import sys
import types
from importlib import machinery
from importlib.machinery import ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any

from dask_oarnight import observer
from dask_oarnight.freezing import view
from dask_oarnight.freezing.view import View

_SUFFIXES = (*machinery.EXTENSION_SUFFIXES, ".py")
_LOADERS = (
    (ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


class _Finder(FileFinder):
    """For a folder with frozen code. It finds a module that a person has removed, and none that one has added."""

    def find_spec(self, fullname: str, target: types.ModuleType | None = None) -> ModuleSpec | None:
        live = super().find_spec(fullname, target)
        if not view.current:
            return live
        with view.suspended():
            return self._as_booked(view.current, fullname, live)

    def _as_booked(self, seen: View, fullname: str, live: ModuleSpec | None) -> ModuleSpec | None:
        folder, last = seen.name_of(self.path, follow=True), fullname.rpartition(".")[2]
        for relative in (stem + suffix for stem in (f"{last}/__init__", last) for suffix in _SUFFIXES):
            name = f"{folder}/{relative}"
            if name in seen.files and not seen.author(name):
                path = os.path.join(self.path, relative)
                return spec_from_file_location(fullname, path if path.endswith(".py") else view.as_read(path))
        if live and not (live.origin and seen.instead_of(live.origin)):
            return live
        if f"{folder}/{last}" not in seen.folders or not os.path.isdir(view.as_read(f"{folder}/{last}")):
            return None
        namespace = ModuleSpec(fullname, None)
        namespace.submodule_search_locations = [os.path.join(self.path, last)]
        return namespace


def _finder_for(entry: str) -> FileFinder:
    if not view.current or view.is_installed(entry):
        raise ImportError
    with view.suspended():
        if view.current.name_of(entry or ".", follow=True) not in view.current.folders:
            raise ImportError
    return _Finder(entry, *_LOADERS)


def _at(code: types.CodeType, path: str) -> types.CodeType:
    constants = (_at(each, path) if isinstance(each, types.CodeType) else each for each in code.co_consts)
    return code.replace(co_filename=path, co_consts=tuple(constants))


@functools.cache
def install() -> None:
    """The loader's own class is changed, since many libraries make one for a path by themselves."""
    stock_code, stock_data = SourceFileLoader.get_code, SourceFileLoader.get_data

    def get_code(loader: SourceFileLoader, fullname: str) -> types.CodeType | None:
        booked = view.current and view.current.booked_source(os.fsdecode(loader.path), is_loading=True)
        if not booked:
            return stock_code(loader, fullname)
        # Its bytecode goes beside the copy, where a later plain run cannot take it for the live file's.
        twin = copy.copy(loader)
        twin.path = booked
        code = stock_code(twin, fullname)
        return code and _at(code, os.fsdecode(loader.path))

    def get_data(loader: SourceFileLoader, path: str) -> bytes:
        return stock_data(loader, view.as_read(os.fsdecode(path)))

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
    SourceFileLoader.get_data = get_data  # type: ignore[assignment, method-assign]
    if observer.library:
        # An import lists whole folders, so any new file beside the code would count as a change.
        FileFinder._fill_cache = observer.hushed(FileFinder._fill_cache)  # type: ignore[attr-defined]
    sys.path_hooks.insert(0, _finder_for)


def run_as_main(path: str, namespace: dict[str, Any]) -> None:
    """As ``python path`` would. runpy would replace ``sys.argv[0]``, and drop the module before exit."""
    loader = SourceFileLoader("__main__", path)
    namespace.update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), namespace)
