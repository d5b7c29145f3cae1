"""What a notebook or a script has changed in the user's modules since it imported them.

The night imports each module afresh. So a new interpreter does that by day too, and what differs here is frozen.
The rest is left to the night: a module may well choose its device or its number of cores as it is imported.
"""

import hashlib
import importlib
import io
import json
import linecache
import os
import pickle
import re
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing import code
from dask_oarnight.freezing.functions.pickling import Pickler
from dask_oarnight.functions.rebuilding import main_namespace
from dask_oarnight.runs.folder import TRIAL_VARIABLE

_PATIENCE = 300
_LOOKUPS = frozenset({"getattr", "vars", "globals", "eval", "__dict__"})
# By the variable's dotted path in its module. None: it is different at each import.
_Digests = dict[str, str | None]
# By module, with its ``__spec__``, which a reload replaces. Kept, since the file may be edited later.
_as_imported: dict[str, tuple[object, _Digests]] = {}


@dataclass
class ModuleState:
    """``values`` are by module and dotted path."""

    values: dict[tuple[str, str], object] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


class _Describer(Pickler):
    """Its output is the same in each process for the same value, even one that cannot be pickled."""

    def persistent_id(self, value: Any) -> object:
        if type(value) is str:
            return value.encode("utf-8", "surrogatepass").hex().encode()
        if type(value) in (set, frozenset):
            return " ".join(sorted(map(_digest, value))).encode()
        is_definition = isinstance(value, type | types.FunctionType) and value.__module__ not in code.MAIN
        if is_definition:
            self.modules.add(value.__module__)
        return code.full_name(value).encode() if is_definition else None

    def reducer_override(self, value: Any) -> Any:
        try:
            reduced = super().reducer_override(value)
            if reduced is NotImplemented and type(value) not in self.dispatch_table:
                reduced = value.__reduce_ex__(5)
        except Exception:
            return str, (type(value).__name__,)
        return (str, (reduced,)) if isinstance(reduced, str) else reduced


def _digest(value: object, modules: set[str] | None = None) -> str:
    """Adds to ``modules`` those that the value refers to."""
    describer = _Describer(content := io.BytesIO())
    try:
        describer.dump(value)
    except Exception:
        return type(value).__name__
    finally:
        if modules is not None:
            modules |= describer.modules
    return hashlib.sha256(content.getbuffer()).hexdigest()


def _variables(owner: Any, module: str, start: str = "") -> Iterator[tuple[str, Any]]:
    """With the attributes of the module's classes, and the defaults of its functions."""
    for name, value in list(vars(owner).items()):
        if (
            not name.isidentifier()
            or name == "_abc_impl"
            or (name[0] == name[-1] == "_" and not callable(value))
        ):
            continue
        yield start + name, value
        is_defined_here = isinstance(value, type | types.FunctionType) and value.__module__ == module
        if is_defined_here and value.__qualname__ == start + name:
            if isinstance(value, type):
                yield from _variables(value, module, f"{start}{name}.")
            else:
                yield from (
                    (f"{start}{name}.{own}", getattr(value, own))
                    for own in ("__defaults__", "__kwdefaults__")
                )


def _names_in(value: Any) -> set[str]:
    """Those that a function's code uses, behind any decorators."""
    names = set()
    for _ in range(10):
        if isinstance(value, types.FunctionType):
            facts = code.facts(value.__code__)
            names |= {*facts.names, *facts.strings}
        attribute = "fget" if isinstance(value, property) else "__wrapped__"
        value = (
            getattr(value, attribute, None) if callable(value) or hasattr(type(value), "__get__") else None
        )
    return names


def _is_users(name: str) -> bool:
    module = sys.modules.get(name)
    has_file = isinstance(module, types.ModuleType) and vars(module).get("__file__")
    return bool(has_file) and name not in code.MAIN and not code.is_library(name)


def _reach(functions: Iterable[types.FunctionType], start: set[str]) -> tuple[dict[str, _Digests], set[str]]:
    """The variables of the user's modules that the code can come to; and every name that all this code uses."""
    names = set[str]().union(*map(_names_in, functions))
    found: dict[str, _Digests] = {}
    wanted, loaded = set(start), list(filter(_is_users, sys.modules.copy()))
    # A function may import a module, or reach it as an attribute of its package.
    while new := [m for m in loaded if m not in found and (m in wanted or {m, m.rpartition(".")[2]} & names)]:
        for module in new:
            found[module] = {}
            for path, value in _variables(sys.modules[module], module):
                found[module][path] = _digest(value, wanted)
                names |= _names_in(value)
    return found, names


def changed(functions: Iterable[types.FunctionType], modules: set[str]) -> ModuleState:
    """``functions`` are pickled by value, and ``modules`` are imported by the pickles."""
    found, names = _reach(functions, modules)
    _import_afresh({module: now for module, now in found.items() if not _is_known(module)})
    state, unsteady = ModuleState(), []
    for module, now in found.items():
        if not _is_known(module):
            state.notes.append(f"{module} cannot be imported afresh here, so its variables are not frozen.")
            continue
        values, before = dict(_variables(sys.modules[module], module)), _as_imported[module][1]
        for path in now:
            last = path.rpartition(".")[2]
            is_read = last in names or "." in path or not names.isdisjoint(_LOOKUPS)
            is_submodule = values[path] is sys.modules.get(f"{module}.{path}", path)
            if now[path] == before.get(path, "") or not is_read or is_submodule:
                continue
            if before.get(path, "") is not None or _is_assigned(last):
                state.values[module, path] = values[path]
            else:
                unsteady.append(f"{module}.{path}")
    if state.values:
        state.notes.append(f"Frozen as it is here, and not as its file has it: {_listed(state.values)}.")
    if unsteady:
        state.notes.append(f"Different at each import, so the night makes its own: {text.some_of(unsteady)}.")
    return state


def _listed(variables: Iterable[tuple[str, str]]) -> str:
    return text.some_of(map(".".join, variables))


def _is_known(module: str) -> bool:
    return module in _as_imported and _as_imported[module][0] is sys.modules[module].__spec__


def _is_assigned(name: str) -> bool:
    """By a cell, or by the script."""
    paths = [
        *(path for path in linecache.cache if not code.is_library_file(path)),
        main_namespace().get("__file__"),
    ]
    source = "".join(line for path in paths if path for line in linecache.getlines(path))
    return bool(re.search(rf"\.{name}\s*(=[^=]|\.seed\()", source))


def _is_edited(module: types.ModuleType) -> bool:
    """Since it was imported, as far as its bytecode's header tells."""
    with suppress(OSError, TypeError), open(module.__cached__, "rb") as file:
        flags, date = file.read(12)[4:8], int(os.stat(str(module.__file__)).st_mtime)
        file.seek(8)
        return not any(flags) and file.read(4) != date.to_bytes(4, "little")
    return False


def _import_afresh(modules: dict[str, _Digests]) -> None:
    first = _ask(modules)
    differing = {m: [p for p in modules[m] if modules[m][p] != first[m].get(p)] for m in first}
    # A second import tells a changed value from one that is drawn, or read from the clock.
    second = _ask([m for m in first if any(path in first[m] for path in differing[m])])
    for module, digests in first.items():
        again = second.get(module, digests)
        steady = {path: digest if again.get(path) == digest else None for path, digest in digests.items()}
        doubtful = [(module, path) for path in differing[module] if steady.get(path)]
        if doubtful and _is_edited(sys.modules[module]):
            raise BadInput(
                f"The file of {module} was edited after it was imported, and gives another {_listed(doubtful)}. "
                f"Call importlib.reload({module}), set its variables again, and book."
            )
        _as_imported[module] = (sys.modules[module].__spec__, steady)


def _ask(modules: Iterable[str]) -> dict[str, _Digests]:
    """Without the modules whose import fails."""
    order = [name for name in sys.modules.copy() if name in modules]
    if not order:
        return {}
    roots = {os.path.dirname(str(sys.modules[name].__file__)) for name in order if "." not in name}
    with tempfile.NamedTemporaryFile() as answer:
        question = pickle.dumps(([*sys.path, *sorted(roots)], sys.argv, order, answer.name))
        command = [
            sys.executable,
            "-B",
            "-c",
            f"import sys; del sys.path[0]; import {__name__} as m; m.answer()",
        ]
        with suppress(OSError, subprocess.SubprocessError, ValueError):
            variables = os.environ | {TRIAL_VARIABLE: "1"}
            subprocess.run(command, input=question, capture_output=True, env=variables, timeout=_PATIENCE)
            return dict(json.load(answer))
    return {}


def answer() -> None:
    """In the new interpreter."""
    sys.path[:], sys.argv, order, path = pickle.load(sys.stdin.buffer)
    for name in order:
        with suppress(Exception, SystemExit):  # The caller says so.
            importlib.import_module(name)
    loaded = (name for name in order if name in sys.modules)
    found = {m: {path: _digest(value) for path, value in _variables(sys.modules[m], m)} for m in loaded}
    with open(path, "w") as file:
        json.dump(found, file)
    os._exit(0)  # A module may have started a thread.
