"""A worker's part: it watches each task, and stores the value if that is cheaper than losing it."""

import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from dask.sizeof import sizeof
from dask.typing import Key
from dask.utils import key_split

from dask_oarnight.dask_internals import graphs
from dask_oarnight.freezing import view
from dask_oarnight.saving.autosave.tasks import Load, Orders, TaskReport, Watched
from dask_oarnight.saving.dependencies.lasting_state import NO_REACH, Reach
from dask_oarnight.saving.dependencies.observation import CannotCheck, Observation, Witness
from dask_oarnight.saving.dependencies.stored import Dependencies, Use
from dask_oarnight.saving.keys import trust
from dask_oarnight.saving.keys.fingerprint import Fingerprint
from dask_oarnight.saving.store import values
from dask_oarnight.saving.store.links import Links
from dask_oarnight.saving.store.records import Value, digest_of
from dask_oarnight.saving.store.space import Grant

# A value is stored when losing it would cost this many times as long. A shuffle that is cut short needs all its inputs.
_GAIN, _GAIN_BEFORE_SHUFFLE = 10, 2
_SECONDS_PER_VALUE = 0.0005
# The speed of storing starts from this guess, which weighs as much as so many bytes of measurement.
_FIRST_SPEED, _FIRST_BYTES = 2e8, 2e7
_CHANGES = (Use.WRITTEN, Use.EDITED, Use.APPENDED)
CHEAPER_TO_COMPUTE = "it is quicker to compute than to store"
OVER_BUDGET = "autosave_budget is used up"


class TaskHost(Protocol):
    """What the saver needs from its worker."""

    @property
    def is_stopping(self) -> bool: ...

    def may_be_partial(self, seconds: float, has_children: bool) -> bool: ...

    def report(self, key: Key, outcome: TaskReport) -> None: ...

    def reserve(self, size: int, debt: float, full: tuple[str, int] | None) -> Grant | None:
        """``full`` is the name and size of a shared file that this worker has done with."""

    def compute_again(self, key: Key, error: Exception) -> Any: ...


class NotStored(Exception):
    """Says why."""


class TaskSaver:
    """Whatever goes wrong here, the task runs and its value is returned."""

    def __init__(self, host: TaskHost, witness: Witness, directory: Path) -> None:
        self._host, self._witness, self._directory = host, witness, directory
        self._links = Links(directory)
        self._lock = threading.Lock()
        self._shared: Grant | None = None
        self._filled = 0
        self._stored_bytes, self._storing_seconds = _FIRST_BYTES, _FIRST_BYTES / _FIRST_SPEED

    def run(self, task: Watched, values: dict[Key, Any]) -> Any:
        self._witness.state.has_run_a_task = True
        is_plain = trust.are_plain_data(values.values())
        try:
            with view.suspended():
                observation = self._observe(task, () if is_plain else values.values())
        except Exception as error:
            self._host.report(task.key, TaskReport(0, f"what it reaches cannot be checked ({error})"))
            observation = None
        if observation is None:
            return task.spec(values)
        began = time.monotonic()
        with observation:
            result = task.spec(values)
            seconds = time.monotonic() - began
        outcome = TaskReport(seconds)
        if task.orders:
            orders = task.orders if is_plain else task.orders._replace(may_vary=True)
            with view.suspended():
                outcome = self._conclude(task, orders, observation, result, seconds)
        has_altered = observation.watch.has_set_variable or bool(
            observation.state and observation.state.changed
        )
        self._host.report(task.key, outcome._replace(has_altered=True) if has_altered else outcome)
        return result

    def _observe(self, task: Watched, values: Iterable[Any]) -> Observation:
        """``values`` are its arguments, if they bring code of their own."""
        reach, roots = task.reach, task.roots
        if brought := trust.code_among(values):
            reach = reach.joined(Reach.of(Fingerprint(tuple, brought, {}, beside={}).parts))
            roots += brought
        return Observation(
            self._witness, reach, None if reach == NO_REACH else roots, key_split(task.key), False
        )

    def _conclude(
        self, task: Watched, orders: Orders, observation: Observation, result: Any, seconds: float
    ) -> TaskReport:
        try:
            if self._host.may_be_partial(seconds, bool(observation.watch.children)):
                raise CannotCheck("the clean stop may have cut it short")
            found = observation.dependencies()
            found.state = observation.state.altered_by_others() if observation.state else {}
            is_silent = result is None and task.can_be_stored and not graphs.is_alias(task.spec)
            if (
                is_silent
                and not observation.watch.inner
                and not any(file.use in _CHANGES for file in found.files)
            ):
                raise CannotCheck("it returns None and writes no file, so its purpose is unseen")
        except CannotCheck as error:
            return TaskReport(seconds, str(error))
        except Exception as error:
            return TaskReport(seconds, f"its files cannot be checked ({error})")
        for file in found.files:
            self._links.keep(file)
        is_fragile = any(file.use is Use.EDITED for file in found.files)
        may_vary = orders.may_vary or is_fragile
        outcome = TaskReport(seconds, None, may_vary, found.to_bytes().decode(), _inputs(found), is_fragile)
        if not task.can_be_stored:
            return outcome
        is_shared_draw = orders.is_shared and (orders.may_vary or orders.follows_unsaved_draw)
        gain = _GAIN_BEFORE_SHUFFLE if orders.feeds_shuffle else _GAIN
        try:
            value = self._store(
                result, orders.debt + seconds, 0 if is_shared_draw or self._host.is_stopping else gain
            )
        except NotStored as error:
            return outcome._replace(why_not_stored=str(error))
        return outcome._replace(value=value)

    def store_later(self, result: Any, debt: float) -> Value:
        """From any thread, whatever it costs. Raises ``NotStored``."""
        with view.suspended():
            return self._store(result, debt, gain=0)

    def _store(self, result: Any, debt: float, gain: float) -> Value:
        """Raises ``NotStored``, as when ``debt`` is not ``gain`` times what storing costs."""
        try:
            estimate = sizeof(result)
            if estimate > values.INLINE_SIZE:
                self._require_gain(estimate, debt, gain)
            pickled = values.Pickled(result)
            if pickled.size <= values.INLINE_SIZE:
                return pickled.inline()
            self._require_gain(pickled.size, debt, gain)
            return self._write(pickled, debt)
        except NotStored:
            raise
        except OSError as error:
            raise NotStored(f"it cannot be written ({error.strerror or error})") from None
        except Exception as error:
            raise NotStored(f"its value cannot be pickled ({str(error)[:100]})") from None

    def _require_gain(self, size: int, debt: float, gain: float) -> None:
        cost = _SECONDS_PER_VALUE + size * self._storing_seconds / self._stored_bytes
        if debt < gain * cost:
            raise NotStored(CHEAPER_TO_COMPUTE)

    def _write(self, pickled: values.Pickled, debt: float) -> Value:
        name, offset = self._place_for(pickled.size, debt)
        began = time.monotonic()
        value = pickled.store(self._directory / name, offset)
        self._stored_bytes += pickled.size
        self._storing_seconds += max(time.monotonic() - began - _SECONDS_PER_VALUE, 0)
        return value

    def _place_for(self, size: int, debt: float) -> tuple[str, int]:
        with self._lock:
            shared = self._shared
            if shared and self._filled + size <= shared.capacity:
                self._filled += size
                return shared.file, self._filled - size
            # A large value gets a file of its own, and leaves the shared one open.
            is_full = shared is not None and size <= shared.capacity // 4
            full = (shared.file, self._filled) if shared and is_full else None
            if is_full:
                self._shared = None
            grant = self._host.reserve(size, debt, full)
            if grant is None:
                raise NotStored(OVER_BUDGET)
            if grant.is_shared:
                self._shared, self._filled = grant, size
            return grant.file, 0

    def load(self, task: Load) -> Any:
        try:
            with view.suspended():
                return values.load(task.value, self._directory, task.classes)
        except Exception as error:
            return self._host.compute_again(task.key, error)


def _inputs(found: Dependencies) -> str:
    read = [file for file in found.files if file.use not in _CHANGES]
    states = sorted(
        (file.path, file.stamp.size, str(file.stamp.digest or file.stamp.modified)) for file in read
    )
    if not (read or found.folders or found.inherited or found.set_up or found.variables):
        return ""
    folders = sorted(folder.digest for folder in found.folders)
    return digest_of(states, folders, found.inherited, found.set_up, found.variables)
