"""The errors that we raise on purpose. Each message names the cause and the way out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class OARNightError(Exception):
    """Base of every error that dask-oarnight raises on purpose."""


class BadInput(OARNightError, ValueError):
    """What the user typed makes no sense, whatever the state of the cluster."""

    def __init__(self, message: str) -> None:
        # A number of endless digits would push the advice off the screen.
        super().__init__(re.sub(r"(\d{20})\d{45,}", r"\1...", message))


class Refused(OARNightError):
    """The request is well formed, but the policy or the batch system will not have it."""


class NoRoom(Refused):
    """The nodes exist, but are not free in the window."""


class JobAtStake(Refused):
    """A change can be made only by giving up the run's job first, which needs the user's word."""


class Elsewhere(Refused):
    """What was asked for is at another site."""

    def __init__(self, message: str, site: str) -> None:
        super().__init__(message)
        self.site = site


class BackendDown(OARNightError):
    """The batch system gave no usable answer."""


class DamagedRun(OARNightError):
    """A run folder cannot be read."""


class NoResult(OARNightError):
    """A run has no value to give."""


class WaitTimeout(OARNightError, TimeoutError):
    """The run was still going when the caller's patience ended."""


def without_inner_frames(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """An error raised on purpose says all in its message, so its traceback ends at the user's call."""

    @wraps(function)
    def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except OARNightError as error:
            raise error.with_traceback(None) from None

    return call


class Complaints:
    """True once it holds any."""

    def __init__(self) -> None:
        self._errors: list[BadInput | Refused] = []

    def __bool__(self) -> bool:
        return bool(self._errors)

    def add(self, error: BadInput | Refused) -> None:
        self._errors.append(error)

    @contextmanager
    def gathering(self) -> Iterator[None]:
        try:
            yield
        except (BadInput, Refused) as error:
            self.add(error)

    def raise_any(self) -> None:
        """As an error of the first one's kind, with a line for each."""
        if len(self._errors) == 1:
            raise self._errors[0]
        if self._errors:
            lines = dict.fromkeys(line for error in self._errors for line in str(error).split("\n"))
            raise type(self._errors[0])("\n".join(lines))
