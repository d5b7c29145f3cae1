"""Facts about functions, classes and modules: whose they are, and which names they use."""

import ast
import builtins
import dis
import hashlib
import os
import re
import sys
import types
from collections import Counter
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dask_oarnight.freezing.file_hooks import Wrapper

STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
OWN_PACKAGE = str(Path(__file__).parents[1]) + os.sep
PACKAGE_FOLDER = re.compile("/(?:site|dist)-packages/")
ATOMS = frozenset({str, int, float, bool, complex, type(None), type(Ellipsis)})
MAIN = ("__main__", "__mp_main__")
# The flags for *args, **kwargs, generators and coroutines. The others depend on where the code was compiled.
CALLING_FLAGS = 0x2AC
_GLOBAL_ACCESS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}


class CodeFacts(NamedTuple):
    """What a code object holds, with the code nested in it."""

    digest: bytes
    globals: tuple[str, ...]
    # Globals, attributes and imports alike.
    names: frozenset[str]
    strings: tuple[str, ...]
    rebinds_globals: bool
    # The modules that it imports as it runs, a relative one with its dots.
    imports: frozenset[str]


@lru_cache(4096)
def facts(code: types.CodeType) -> CodeFacts:
    every_step = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    steps = [step for step in every_step if step.opname in _GLOBAL_ACCESS]
    # The level comes two steps before the import.
    pairs = zip(every_step, every_step[2:], strict=False)
    imports = {"." * level.argval + step.argval for level, step in pairs if step.opname == "IMPORT_NAME"}
    used = {step.argval for step in steps}
    rebinds = any(not step.opname.startswith("LOAD") for step in steps)
    names = set(code.co_names)
    strings = [value for value in code.co_consts if isinstance(value, str)]
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            inner = facts(value)
            used.update(inner.globals)
            names.update(inner.names)
            strings.extend(inner.strings)
            imports |= inner.imports
            rebinds |= inner.rebinds_globals
    content = (
        code.co_code,
        getattr(code, "co_exceptiontable", b""),
        _constant(code.co_consts),
        (code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars),
        (code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags & CALLING_FLAGS),
    )
    digest = hashlib.sha256(ascii(content).encode()).digest()
    return CodeFacts(
        digest, tuple(sorted(used)), frozenset(names), tuple(strings), rebinds, frozenset(imports)
    )


def _constant(value: object) -> object:
    """A form of the constant whose repr is the same in every process."""
    if isinstance(value, types.CodeType):
        return {"code": facts(value).digest}
    if isinstance(value, tuple):
        return tuple(map(_constant, value))
    if isinstance(value, frozenset):
        return sorted(ascii(_constant(member)) for member in value)
    return value


@cache
def sole_definitions(path: str) -> dict[str, int]:
    """The first line of each function whose name no other in the file has."""
    try:
        tree = ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return {}
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    counts = Counter(node.name for node in functions)
    return {
        node.name: (node.decorator_list[0] if node.decorator_list else node).lineno
        for node in functions
        if counts[node.name] == 1
    }


def is_library_file(path: str) -> bool:
    return bool(PACKAGE_FOLDER.search(path)) or path.startswith((STANDARD_LIBRARY, OWN_PACKAGE, "<frozen"))


def is_library(module_name: object) -> bool:
    """Whether the module came with Python or with an installed package."""
    if not isinstance(module_name, str) or module_name in MAIN:
        return False
    # Compiled packages report submodules that cannot be imported.
    module = sys.modules.get(module_name) or sys.modules.get(module_name.partition(".")[0])
    attributes = getattr(module, "__dict__", {})
    if file := attributes.get("__file__"):
        return is_library_file(file)
    if folders := list(attributes.get("__path__") or ()):
        return all(is_library_file(folder + os.sep) for folder in folders)
    package, dot, _ = module_name.rpartition(".")
    return is_library(package) if dot else is_standard(module_name) or module_name in sys.builtin_module_names


def is_standard(module_name: str) -> bool:
    return module_name.partition(".")[0] in sys.stdlib_module_names


def is_found_by_name(value: Any) -> bool:
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in getattr(value, "__qualname__", "").split("."):
        found = getattr(found, part, None)
    # The night wraps some of Python's functions.
    return found is value or (type(found) is Wrapper and found.__wrapped__ is value)


def is_sent_by_value(cls: type) -> bool:
    """Whether a worker's class is a copy of the script's, rather than one that it has imported."""
    is_pythons = cls.__module__ in ("builtins", "abc", "typing")
    return cls.__module__ in MAIN or not (is_pythons or is_library(cls.__module__) or is_found_by_name(cls))


def is_shipped(namespace: dict[str, object]) -> bool:
    """Whether these globals are a copy that came with a task, rather than a module's own."""
    return getattr(sys.modules.get(str(namespace.get("__name__"))), "__dict__", None) is not namespace


def shares_nothing(function: object) -> bool:
    """Whether it came by value, and holds nothing that other code in its task could change or compare with."""
    if type(function) is not types.FunctionType or not is_shipped(function.__globals__):
        return False
    if function.__closure__ or vars(function) or facts(function.__code__).rebinds_globals:
        return False
    defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    if not ATOMS.issuperset(map(type, defaults)):
        return False
    return all(_is_fixed(function.__globals__, name) for name in facts(function.__code__).globals)


def _is_fixed(namespace: dict[str, object], name: str) -> bool:
    """Whether the name stands for a builtin that reads no variable, or for an imported module."""
    if name not in namespace:
        return hasattr(builtins, name) and name not in ("globals", "eval", "exec")
    value = namespace[name]
    return isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value


def full_name(value: Any) -> str:
    module = value.__module__
    return f"{'__main__' if module in MAIN else module}:{value.__qualname__}"
