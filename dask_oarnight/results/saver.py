"""Runs a checkpointed call, or finds its result."""

import os
import time
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dask_oarnight import text
from dask_oarnight.freezing import code
from dask_oarnight.results import watching
from dask_oarnight.results.first_keys import FirstKey
from dask_oarnight.results.keys import FUNCTION, Fingerprint
from dask_oarnight.results.observation import CannotCheck, Observation, named_paths
from dask_oarnight.results.places import Places
from dask_oarnight.results.receipt import Receipt
from dask_oarnight.results.store import Found, Store
from dask_oarnight.results.validity import Validity
from dask_oarnight.runs.calls import Call, CallLog, Outcome
from dask_oarnight.runs.past import Past

# For the first release's keys: a number of steps, and so many more for each object of the call.
_FIRST_KEY_STEPS, _STEPS_PER_OBJECT = 50_000, 100


class Host(Protocol):
    """What the saver needs from the process that it runs in."""

    def note(self, words: str) -> None: ...

    def may_be_partial(self, seconds: float, has_children: bool) -> bool: ...

    def gpu_error(self) -> str | None: ...


class _Lookup:
    """One call, and what the search for its result has turned up."""

    def __init__(self, function: Callable[..., Any], fingerprint: Fingerprint, is_task: bool) -> None:
        self.function, self.fingerprint, self.is_task = function, fingerprint, is_task
        self.receipt = Receipt()
        self.objection: str | None = None

    @property
    def seeds(self) -> list[str]:
        return [generator.origin for generator in self.fingerprint.parts.generator_copies]

    def generator_states(self) -> list[bytes]:
        return [generator.state() for generator in self.fingerprint.parts.generator_copies]


class Saver:
    """One process's checkpointed calls. Whatever goes wrong here, the function is called."""

    def __init__(self, host: Host, places: Places, past: Past, log: CallLog) -> None:
        self._host, self._places, self._attempt, self.log = host, places, past.attempt, log
        self._store = Store(Path(places.results), past.attempt)
        self._validity = Validity(places, past)

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, object],
        is_task: bool = False,
    ) -> Any:
        """``is_task`` says that the call is the whole of a Dask task."""
        callers = watching.enclosing()
        with watching.Unwatched():
            lookup = self._begin(function, args, kwargs, is_task)
            found = lookup and self._find(lookup, args, kwargs)
            observation = self._observe(lookup) if lookup and not found else None
        if lookup and found:
            result = found.value
        elif lookup and observation:
            states, began = lookup.generator_states(), time.monotonic()
            with observation.watch:
                result = function(*args, **kwargs)
            with watching.Unwatched():
                if not self._host.may_be_partial(time.monotonic() - began, observation.watch.has_children):
                    self._save(lookup, observation, result, has_drawn=states != lookup.generator_states())
        else:
            return function(*args, **kwargs)
        for caller in callers:
            caller.receipts.append(lookup.receipt)
        return result

    def flush(self) -> None:
        self.log.flush()
        with suppress(OSError):  # What did not reach the disk is computed again.
            self._store.flush()

    def _begin(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, object], is_task: bool
    ) -> _Lookup | None:
        try:
            return _Lookup(function, Fingerprint(function, args, kwargs), is_task)
        except Exception as error:
            self._cannot_save(
                function, f"its arguments or the globals that it reads cannot be hashed ({error})"
            )
            return None

    def _observe(self, lookup: _Lookup) -> Observation | None:
        try:
            return Observation(self._validity, lookup.fingerprint.mentions)
        except Exception as error:
            self._cannot_save(lookup.function, f"its files cannot be checked ({error})")
            return None

    def _find(self, lookup: _Lookup, args: tuple[Any, ...], kwargs: dict[str, object]) -> Found | None:
        fingerprint = lookup.fingerprint
        found = self._store.load(fingerprint.key, fingerprint.parts.classes, partial(self._accepts, lookup))
        if not found and not lookup.objection and self._store.has_first_release_records:
            found = self._find_from_first_release(lookup, args, kwargs)
        if found and found.attempt < self._attempt:
            self.log.count_reuse(fingerprint.key)
            self._log(lookup, "reused")
        return found

    def _accepts(self, lookup: _Lookup, stored: bytes, attempt: int) -> bool:
        receipt = Receipt.from_bytes(stored)
        objection: str | None
        if receipt.needs_own_task and not lookup.is_task:
            objection = "it changes its globals"
        elif receipt.seeds not in (None, lookup.seeds):
            objection = "the seed of the global random generator differs"
        else:
            objection = self._validity.objection(receipt, attempt)
        if objection is None:
            lookup.receipt = receipt
        elif attempt < self._attempt:
            lookup.objection = lookup.objection or objection
        return objection is None

    def _find_from_first_release(
        self, lookup: _Lookup, args: tuple[Any, ...], kwargs: dict[str, object]
    ) -> Found | None:
        fingerprint, places = lookup.fingerprint, self._places
        if fingerprint.parts.has_hidden_state:
            return None
        generated = [cls for cls in fingerprint.parts.classes.values() if code.is_library(cls.__module__)]
        steps = _FIRST_KEY_STEPS + _STEPS_PER_OBJECT * fingerprint.size
        first = FirstKey(places.script, steps, generated)
        try:
            first.add_call(lookup.function, args, kwargs)
        except Exception:  # Ambiguous, or a call that it could not save.
            return None

        def accepts(stored: bytes, attempt: int) -> bool:
            in_key = {
                os.path.abspath(path) for path in fingerprint.mentions.in_arguments if not path.is_dir()
            }
            named = named_paths(fingerprint.mentions, places).keys() - in_key
            return self._validity.holds_without_receipt(named, attempt)

        return self._store.load(first.key(first.file_states()), first.classes, accepts)

    def _save(self, lookup: _Lookup, observation: Observation, result: Any, has_drawn: bool) -> None:
        fingerprint = lookup.fingerprint
        try:
            receipt = lookup.receipt = observation.receipt()
            # Kernels run behind the call's back, so it may have returned what they never wrote.
            if cause := self._host.gpu_error():
                raise CannotCheck(f"its work on the GPU ended in {cause}")
            receipt.seeds = lookup.seeds if has_drawn else None
            if changed := fingerprint.changes():
                if not (lookup.is_task and fingerprint.are_task_copies(changed)):
                    labels = [_described(lookup.function, label) for label in changed if label != FUNCTION]
                    raise CannotCheck(
                        f"it changes its {text.some_of(labels or ['own state'], 3)}, so it is not pure"
                    )
                receipt.needs_own_task = True
            self._store.save(fingerprint.key, result, fingerprint.parts.classes, receipt.to_bytes())
        except CannotCheck as error:
            self._cannot_save(lookup.function, str(error))
        except Exception as error:
            self._cannot_save(lookup.function, getattr(error, "strerror", None) or repr(error))
        else:
            self._log(lookup, "saved")

    def _log(self, lookup: _Lookup, outcome: Outcome) -> None:
        name = _name(lookup.function)
        if self.log.wants(name, outcome):
            digests = lookup.fingerprint.digests()
            described = {_described(lookup.function, label): digest for label, digest in digests.items()}
            self.log.add(Call(name, outcome, described, lookup.objection))

    def _cannot_save(self, function: Callable[..., Any], why: str) -> None:
        self._host.note(
            f"Some results of {_name(function)} are not saved: {why[:200]}. The computation goes on."
        )


def _name(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    name = getattr(function, "__qualname__", type(function).__name__)
    if isinstance(function, types.FunctionType) and name.endswith("<lambda>"):
        return f"the lambda of line {function.__code__.co_firstlineno}"
    return str(name)


def _described(function: Callable[..., Any], label: str) -> str:
    """An argument's label, with its name where the function has one for it."""
    position = label.removeprefix("argument ")
    if position.isdigit() and isinstance(function, types.FunctionType):
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        if int(position) <= len(names):
            return f"argument {names[int(position) - 1]}"
    return label.removesuffix("=")
