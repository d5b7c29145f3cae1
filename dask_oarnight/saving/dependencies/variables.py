"""The environment variables that a call reads or sets, seen through ``os.environ``."""

import hashlib
import os
import re
import sys
from contextvars import ContextVar
from functools import cache
from types import FrameType
from typing import Any

from dask_oarnight.freezing import code
from dask_oarnight.runs import launcher
from dask_oarnight.saving.dependencies import watching

_BETWEEN = ("os", "collections.abc", "_collections_abc", __name__)
_OF_THE_JOB = re.compile(
    r"_*DASK_(PARENT(_PID)?|INTERNAL_.*|DISTRIBUTED__CLIENT__SECURITY_LOADER)|LD_PRELOAD|(PMIX?|OAR|SLURM|PBS)_.*"
    r"|MASTER_(ADDR|PORT)|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID"
    # Batch systems give these to the control node alone.
    r"|ENVIRONMENT|HOST(NAME)?|NCPUS"
)
_JOB_IDS = ("OAR_JOB_ID", "SLURM_JOB_ID", "PBS_JOBID")
# Whether a worker is running what the script sent to set it up.
is_set_up = ContextVar("oarnight_is_set_up", default=False)
# Without what libraries and modules set as they are imported, since a new worker has not imported them yet.
_settled: dict[str, str] = {}
# The names of those. Their values may have come from a file.
derived: set[str] = set()


def digest(value: str | None) -> str:
    """A value may be a secret."""
    return "" if value is None else hashlib.sha256(os.fsencode(value)).hexdigest()[:16]


def digests() -> dict[str, str]:
    return {name: digest(value) for name, value in _settled.copy().items()}


def settled() -> dict[str, str]:
    return _settled.copy()


def names_the_job(words: str) -> bool:
    """Whether a path or a value holds the job's id. A short one would too often be there by chance."""
    ids = ((_settled or os.environ).get(name, "").partition(".")[0] for name in _JOB_IDS)
    return any(
        re.search(rf"(?<!\d){re.escape(own)}(?!\d)", words) for own in ids if len(own) > 2 and own in words
    )


def describes_the_job(name: str) -> bool:
    """Those differ in each attempt, and libraries and programs read them as a matter of course.

    Sites add their own, such as a scratch folder that is named after the job.
    """
    value = (_settled or os.environ).get(name, "")
    return (
        bool(_OF_THE_JOB.fullmatch(name)) or launcher.describes_the_login(name, value) or names_the_job(value)
    )


def _caller() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in _BETWEEN:
        frame = frame.f_back
    return frame


def _is_users(frame: FrameType) -> bool:
    return not code.is_library(frame.f_globals.get("__name__"))


def _note_read(name: str) -> None:
    watches = [watch for watch in watching.concerned() if name not in watch.own_variables]
    is_users = bool(watches) and _is_users(_caller())
    for watch in watches:
        watch.variables[name] += 1
        watch.users_variables[name] += is_users


def _note_change(name: str, value: str | None, is_worker: bool) -> None:
    watches, frame = watching.concerned(), _caller()
    is_by_import = frame.f_code.co_name == "<module>" or not _is_users(frame)
    if is_by_import and (watches or is_worker) and not is_set_up.get():
        derived.add(name)
        for watch in watches:
            watch.has_derived_variable = True
        return
    derived.discard(name)
    for watch in watches:
        watch.own_variables.add(name)
        watch.has_set_variable |= _settled.get(name) != value
    if value is None:
        _settled.pop(name, None)
    else:
        _settled[name] = value


@cache
def _install(is_worker: bool) -> None:
    kind: Any = type(os.environ)
    get, put, remove, each = kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__

    def get_one(self: Any, name: Any) -> Any:
        if isinstance(name, str | bytes):
            _note_read(os.fsdecode(name))
        return get(self, name)

    def put_one(self: Any, name: Any, value: Any) -> None:
        put(self, name, value)
        _note_change(os.fsdecode(name), os.fsdecode(value), is_worker)

    def remove_one(self: Any, name: Any) -> None:
        remove(self, name)
        _note_change(os.fsdecode(name), None, is_worker)

    def go_through(self: Any) -> Any:
        for watch in watching.concerned():
            watch.environment_copies += 1
        return each(self)

    kind.__getitem__, kind.__setitem__, kind.__delitem__, kind.__iter__ = (
        get_one,
        put_one,
        remove_one,
        go_through,
    )


def follow(is_worker: bool) -> None:
    """Once in a process. Later calls change nothing."""
    if not _settled:
        _settled.update(os.environ)
        _install(is_worker)
