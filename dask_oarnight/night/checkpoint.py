"""``@checkpointed``: results that outlive their job."""

import functools
import itertools
import sys
import types
from collections.abc import Callable
from contextlib import suppress
from inspect import iscoroutinefunction, isgeneratorfunction
from typing import Any, TypeVar, cast

from dask_oarnight.errors import BadInput
from dask_oarnight.night.context import Session, session
from dask_oarnight.night.fingerprint import Fingerprint
from dask_oarnight.night.results import MISSING, Results
from dask_oarnight.runs import files
from dask_oarnight.runs.aftermath import CHECKPOINTED_MARK

Function = TypeVar("Function", bound=Callable[..., Any])


class _Saver:
    def __init__(self, own: Session) -> None:
        self._session = own
        self._code_root = f"{own.folder.path}/code/"
        self._results = Results(own.folder.results / own.plan.results, f"{own.attempt}-{files.HOST}")
        self._hits = itertools.count(1)
        self.reused = 0
        with suppress(OSError):
            files.first_to_mark(own.folder.results / CHECKPOINTED_MARK)

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fingerprint = self._fingerprint(function, args, kwargs)
        if fingerprint is None:
            return function(*args, **kwargs)
        before = fingerprint.file_states()
        result = self._results.load(fingerprint.key(before), fingerprint.classes)
        if result is not MISSING:
            self.reused = next(self._hits)
            return result
        result = function(*args, **kwargs)
        if not self._session.is_cut_short():
            # A file that the call created is its output, and will be there next time.
            states = [old or new for old, new in zip(before, fingerprint.file_states(), strict=True)]
            try:
                self._results.save(fingerprint.key(states), result, fingerprint.classes)
            except Exception as error:
                self._cannot_save(function, error.strerror if isinstance(error, OSError) else repr(error))
        return result

    def _fingerprint(self, function: Callable[..., Any], *call: Any) -> Fingerprint | None:
        fingerprint = Fingerprint(self._code_root)
        try:
            fingerprint.add_call(function, *call)
        except Exception as error:
            self._cannot_save(
                function, f"its arguments or the globals that it reads cannot be hashed ({error})"
            )
            return None
        return fingerprint

    def _cannot_save(self, function: Callable[..., Any], why: str | None) -> None:
        name = getattr(function, "__qualname__", type(function).__name__)
        self._session.note(
            f"Some results of {name} are not saved: {str(why)[:200]}. The computation goes on."
        )


_savers: dict[Session, _Saver] = {}


def reused() -> int:
    """How many results this process has loaded instead of computing them."""
    return sum(saver.reused for saver in _savers.values())


class _Checkpointed:
    """A class rather than a closure, so that a task carries the user's function and little else."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        own = session()
        if own is None:
            return self.__wrapped__(*args, **kwargs)
        saver = _savers.get(own) or _savers.setdefault(own, _Saver(own))
        return saver.call(self.__wrapped__, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        found: Any = sys.modules.get(self.__module__) if self.__module__ != "__main__" else None
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (_Checkpointed, (self.__wrapped__,))

    def __repr__(self) -> str:
        return f"checkpointed({self.__wrapped__!r})"


def checkpointed(function: Function) -> Function:
    """Save each result of a pure function as its task ends, and reuse it in the run's later attempts.

    A result is reused when the arguments, the closure and the globals that the function reads are equal,
    and the code, the packages and the run's ``inputs`` have not changed. Exceptions are not saved.
    Outside a run, the function is simply called.
    """
    if hasattr(function, "__dask_graph__"):
        raise BadInput("Put @checkpointed below @delayed, next to the function.")
    if not callable(function) or iscoroutinefunction(function) or isgeneratorfunction(function):
        raise BadInput(f"checkpointed needs a plain function that returns its result, not {function!r}.")
    return cast(Function, _Checkpointed(function))
