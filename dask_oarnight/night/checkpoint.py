"""``@checkpointed``, for results that outlive their job, and ``@never_saved``, for those that must not."""

import copyreg
import functools
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from contextlib import suppress
from inspect import iscoroutinefunction, isgeneratorfunction
from typing import Any, TypeVar, cast

import cloudpickle

from dask_oarnight.dask_internals import is_whole_task
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing import code, view
from dask_oarnight.night.common import process
from dask_oarnight.night.common.places import witness_of
from dask_oarnight.night.context import Session, session
from dask_oarnight.runs import files
from dask_oarnight.runs.calls import CallLog
from dask_oarnight.runs.paths import CHECKPOINTED_MARK
from dask_oarnight.saving.checkpointed import Saver
from dask_oarnight.saving.dependencies import watching
from dask_oarnight.saving.keys import generators

Function = TypeVar("Function", bound=Callable[..., Any])

_savers: dict[Session, Saver] = {}


def _new_saver(own: Session) -> Saver:
    folder = own.folder
    with suppress(OSError):  # On a full disk, calls are still made.
        files.first_to_mark(folder.results / CHECKPOINTED_MARK)
    return Saver(own, witness_of(own.folder, own.attempt, own.plan), CallLog(folder.calls(own.attempt)))


def reused() -> int:
    """How many results this process has taken from earlier attempts."""
    return sum(saver.log.reused for saver in _savers.values())


def flush_logs() -> None:
    for saver in list(_savers.values()):
        saver.flush()


class _Checkpointed:
    """A class rather than a closure, so that a task carries the user's function and little else."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = session()
        if own is None:
            return self.__wrapped__(*args, **kwargs)
        if own not in _savers:
            with view.suspended():
                _savers.setdefault(own, _new_saver(own))
        return _savers[own].call(self.__wrapped__, args, kwargs, is_whole_task(sys._getframe(1)))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        if code.is_found_by_name(self):
            if self.__module__ not in code.MAIN:
                return str(vars(self)["__qualname__"])
            if carrier := vars(self).get("_carrier"):
                return copyreg.__newobj__, (_Checkpointed,), carrier  # type: ignore[attr-defined]
        if "_pickled" not in vars(self) and code.shares_nothing(self.__wrapped__):
            # The scheduler sends the function with each task, and would take it apart three times for each.
            self._pickled = cloudpickle.dumps(self.__wrapped__)
        if "_pickled" in vars(self):
            return _from_pickled, (self._pickled,)
        return _Checkpointed, (self.__wrapped__,)

    def __setstate__(self, carrier: Callable[[], Callable[..., Any]]) -> None:
        functools.update_wrapper(self, carrier(), updated=())

    def _add_carrier(self) -> None:
        """The script's function has lost its name to this object, and plain pickle needs a name.

        The carrier has one, as an attribute of ours. Cloudpickle still sends it by value, as a worker needs.
        """
        function = self.__wrapped__

        def carrier() -> Callable[..., Any]:
            return function

        carrier.__module__ = self.__module__
        carrier.__qualname__ = f"{vars(self).get('__qualname__')}._carrier"
        carrier.__annotations__ = {}
        self._carrier = carrier

    def __repr__(self) -> str:
        return f"checkpointed({self.__wrapped__!r})"


@functools.lru_cache(256)
def _from_pickled(pickled: bytes) -> _Checkpointed:
    return _Checkpointed(pickle.loads(pickled))


def checkpointed(function: Function) -> Function:
    """Save each result of a pure function as its task ends, and reuse it in the run's later attempts.

    A result is reused when the arguments, the closure and the globals that the function reads are equal,
    the files that the call used are as it left them, and the code, the packages and the run's ``inputs``
    have not changed. Exceptions are not saved, nor is a call that changes its arguments.
    Outside a run, the function is simply called.
    """
    if hasattr(function, "__dask_graph__"):
        raise BadInput("Put @checkpointed below @delayed, next to the function.")
    if not callable(function) or iscoroutinefunction(function) or isgeneratorfunction(function):
        raise BadInput(f"checkpointed needs a plain function that returns its result, not {function!r}.")
    if process.RUN in os.environ:
        generators.mark_copies()
        watching.begin()
    wrapper = _Checkpointed(function)
    if wrapper.__module__ in code.MAIN:
        wrapper._add_carrier()
    return cast(Function, wrapper)


def adopt(values: Iterable[object]) -> None:
    """Have the checkpointed functions among these, which came in a pickle, behave as if defined here."""
    for value in list(values):
        if isinstance(value, _Checkpointed) and value.__module__ in code.MAIN:
            generators.mark_copies()
            value._add_carrier()


def never_saved(function: Function) -> Function:
    """Have ``autosave`` run, in every attempt, each task that calls this function, and all that follow from it.

    It is for what ``autosave`` cannot see: the clock.
    """
    if hasattr(function, "__dask_graph__"):
        raise BadInput("Put @never_saved below @delayed, next to the function.")
    if not callable(function):
        raise BadInput(f"never_saved needs a function, not {function!r}.")
    if iscoroutinefunction(function):  # Those always run again.
        return function

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        watching.note_effect("it is under never_saved", even_if_vouched=True)
        return function(*args, **kwargs)

    return cast(Function, call)
