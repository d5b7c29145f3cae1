"""From a function and its arguments to a program that can be booked."""

import functools
import inspect
import os
import re
import sys
import tempfile
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from dask_oarnight.errors import BadInput, OARNightError
from dask_oarnight.freezing import code
from dask_oarnight.freezing.functions import culprit, module_state, outline
from dask_oarnight.freezing.functions.pickling import ArgumentPickler, FunctionPickler, Pickler, is_definition
from dask_oarnight.freezing.program import Function, Program
from dask_oarnight.functions import rebuilding
from dask_oarnight.functions.rebuilding import PYTHON
from dask_oarnight.runs import cells, files
from dask_oarnight.runs.paths import CallPaths

_Pickler = TypeVar("_Pickler", bound=Pickler)
_WAY_OUT = "Make it inside the function, which runs at night."


@contextmanager
def frozen_call(function: Callable[..., Any], args: object, kwargs: object) -> Iterator[Program]:
    """The program's files last as long as the block. Raises ``BadInput`` for what the night could not load."""
    args, kwargs = _checked(function, args, {} if kwargs is None else kwargs)
    with tempfile.TemporaryDirectory(prefix="oarnight-") as directory:
        call = CallPaths(Path(directory).resolve())
        arguments = _dump(ArgumentPickler, call.arguments, (args, kwargs), _by_name(function, args, kwargs))
        files.publish_json(call.parameters, _parameters(function, args, kwargs))
        facts = Function(
            name=_name(function),
            definition=function.__qualname__ if is_definition(function) else None,
            origin=_origin(),
            argument_definitions=sorted(arguments.definitions),
            argument_modules=sorted(arguments.modules),
            python=PYTHON if arguments.functions else None,
        )
        yield _program(call, function, facts, arguments.functions)


@contextmanager
def redefined(old: Program) -> Iterator[Program | None]:
    """With the function as this process defines it, if it is the booking's script, or a notebook in its folder."""
    facts, namespace = old.function, rebuilding.main_namespace()
    function = namespace.get(facts.definition or "") if facts else None
    if not facts or not is_definition(function) or (_origin(), os.getcwd()) != (facts.origin, old.directory):
        yield None
        return
    for name in facts.argument_definitions:
        if not is_definition(namespace.get(name)):
            raise BadInput(f"The run's arguments need {name}, which is not defined here. Define it first.")
    with tempfile.TemporaryDirectory(prefix="oarnight-") as directory:
        new = _program(CallPaths(Path(directory).resolve()), function, facts)
        yield replace(new, code_path=list(dict.fromkeys([*old.code_path, *new.code_path])))


def _origin() -> str | None:
    path = rebuilding.main_namespace().get("__file__")
    return os.path.realpath(path) if path else None


def _checked(function: Any, args: object, kwargs: object) -> tuple[tuple[object, ...], dict[str, object]]:
    if not isinstance(args, list | tuple | range):
        raise BadInput(
            f"args must be a list of arguments, not a {type(args).__name__}. For one, write [value]."
        )
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        raise BadInput("kwargs must be a dict of the function's keyword arguments, by name.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BadInput(f"{_name(function)}() is a generator, which nothing would consume. Return a list.")
    # A decorator may supply arguments of its own, and a compiled function may have no signature.
    if inspect.isfunction(function) or inspect.ismethod(function):
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise BadInput(f"{_name(function)}() cannot take these args and kwargs: {error}.") from None
    return tuple(args), dict(kwargs)


def _name(function: Any) -> str:
    named = getattr(function, "func", function)
    return re.sub(r"\W", "", str(getattr(named, "__name__", type(named).__name__))) or "function"


def _by_name(function: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    body = getattr(function, "__code__", None)
    names = body.co_varnames[inspect.ismethod(function) : body.co_argcount] if body else ()
    labels = [*names, *map(str, range(len(names) + 1, len(args) + 1))]
    given = {**dict(zip(labels, args, strict=False)), **kwargs}
    return {f"argument {label}": value for label, value in given.items()}


def _parameters(function: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    """The fields of the run's record that let the table do without the pickles."""
    try:
        signature = inspect.signature(function)
        given = signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):  # A compiled function, or a decorator that supplies arguments.
        return {"parameters": cells.of_arguments(_numbered(args) | dict(kwargs))}
    named: dict[str, object] = {}
    defaults = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            named |= _numbered(given[name]) if 0 < len(given.get(name, ())) <= cells.MOST_COLUMNS else {}
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= given.get(name, {})
        else:
            named[name] = given.get(name, parameter.default)
            if name not in given and name not in getattr(function, "keywords", ()):
                defaults[name] = parameter.default
    if isinstance(function, functools.partial):
        named = _parameters_of_partial(function) | named
    return {"parameters": cells.of_arguments(named), "defaults": list(cells.of_arguments(defaults))}


def _parameters_of_partial(function: "functools.partial[Any]") -> dict[str, object]:
    """Its signature leaves out those that it supplies."""
    with suppress(TypeError, ValueError):  # Its keywords still have names.
        return (
            dict(zip(inspect.signature(function.func).parameters, function.args, strict=False))
            | function.keywords
        )
    return function.keywords


def _numbered(args: Sequence[object]) -> dict[str, object]:
    return {f"arg{number}": value for number, value in enumerate(args, 1)}


def _dump(kind: type[_Pickler], path: Path, content: object, named: Mapping[str, object]) -> _Pickler:
    try:
        with open(path, "wb", opener=files.private_opener) as file:
            pickler = kind(file)
            pickler.dump(content)
    except OSError as error:
        raise OARNightError(
            f"Cannot pickle the call in {path.parent}: {error}. Make room, or set TMPDIR."
        ) from None
    except Exception as error:
        raise BadInput(f"Nothing is booked, since {culprit.explain(named, error)} {_WAY_OUT}") from None
    return pickler


def _program(
    call: CallPaths, function: Any, facts: Function, in_arguments: Sequence[types.FunctionType] = ()
) -> Program:
    namespace = rebuilding.main_namespace()
    names = filter(None, [facts.definition, *facts.argument_definitions])
    # Interned, since pickle writes a string that it has met by reference, and equal pickles keep saved results.
    definitions = {sys.intern(name): namespace[name] for name in names}
    named = {"the function": function, **definitions}
    pickler = _dump(FunctionPickler, call.function, (function, definitions), named)
    state = module_state.changed(
        [*pickler.functions, *in_arguments], {*pickler.modules, *facts.argument_modules}
    )
    if state.values:
        named |= {".".join(variable): value for variable, value in state.values.items()}
        pickler = _dump(FunctionPickler, call.function, (function, definitions, state.values), named)
    changed = (module for module, _ in state.values)
    modules, roots = _imports({*pickler.modules, *facts.argument_modules, *changed})
    files.publish(call.outline, outline.outline(pickler.functions, modules))
    files.publish_json(call.texts, outline.texts(pickler.functions))
    is_copied = bool(state.values) or any(
        not code.is_library_file(each.__code__.co_filename) for each in pickler.functions
    )
    facts = replace(
        facts, python=PYTHON if pickler.functions else facts.python, is_copied=is_copied, notes=state.notes
    )
    return Program.of_function(str(call.outline), facts, roots)


def _imports(names: Collection[str]) -> tuple[set[str], list[str]]:
    """What the night must be able to import, and the folders from which the user's own part of it came."""
    modules, roots = set(), []
    for name in sorted(names):
        path = getattr(sys.modules.get(name), "__file__", None)
        if not path or name in code.MAIN:
            continue
        if code.is_library_file(path):
            modules.add(name.partition(".")[0])
        else:
            modules.add(name)
            roots.append(_root(name, Path(path)))
    return modules - sys.stdlib_module_names - {"dask_oarnight", "cloudpickle"}, roots


def _root(name: str, path: Path) -> str:
    place = path.parent if path.stem == "__init__" else path.with_name(path.name.partition(".")[0])
    parts = tuple(name.split("."))
    if place.parts[-len(parts) :] != parts:
        raise BadInput(
            f"The module {name} was loaded from {path}, where no import would find it at night. "
            "Import it under its file's name, or use cloudpickle.register_pickle_by_value."
        )
    return os.path.realpath(place.parents[len(parts) - 1])
