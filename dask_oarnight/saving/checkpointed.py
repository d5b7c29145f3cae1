"""Runs a checkpointed call, or finds its result."""

import os
import sys
import threading
import time
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dask_oarnight import text
from dask_oarnight.freezing import code, view
from dask_oarnight.runs.calls import Call, CallLog, Fate
from dask_oarnight.saving.dependencies import code_changes, watching
from dask_oarnight.saving.dependencies.lasting_state import Reach, StateWatch
from dask_oarnight.saving.dependencies.observation import CannotCheck, Observation, Witness
from dask_oarnight.saving.dependencies.stored import Dependencies
from dask_oarnight.saving.keys.fingerprint import FUNCTION, Fingerprint
from dask_oarnight.saving.keys.first_keys import FirstKey
from dask_oarnight.saving.store.results import Found, Store

# For the first release's keys: a number of steps, and so many more for each object of the call.
_FIRST_KEY_STEPS, _STEPS_PER_OBJECT = 50_000, 100


class CallHost(Protocol):
    """What the saver needs from the process that it runs in."""

    def note(self, words: str) -> None: ...

    def may_be_partial(self, seconds: float, has_children: bool) -> bool: ...

    def gpu_error(self) -> str | None: ...


class _Lookup:
    """One call, and what the search for its result has turned up."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, object], is_task: bool
    ) -> None:
        self.function, self.whole, self.is_task = function, [function, args, kwargs], is_task
        self.fingerprint = fingerprint = Fingerprint(function, args, kwargs)
        self.dependencies = Dependencies()
        self.reach = Reach.of(fingerprint.parts)
        self.objection: str | None = None

    @property
    def roots(self) -> list[object] | None:
        """What to watch for lasting state, if it may reach some that its key does not hold."""
        reach = self.reach
        return self.whole if reach.has_hidden_state or reach.has_cache else None

    @property
    def seeds(self) -> list[str]:
        return [generator.origin for generator in self.fingerprint.parts.generator_copies]

    def generator_states(self) -> list[bytes]:
        return [generator.state() for generator in self.fingerprint.parts.generator_copies]


class Saver:
    """One process's checkpointed calls. Whatever goes wrong here, the function is called."""

    def __init__(self, host: CallHost, witness: Witness, log: CallLog) -> None:
        self._host, self._witness, self.log = host, witness, log
        self._places, self._validity = witness.places, witness.validity
        self._attempt = self._validity.past.attempt
        self._store = Store(Path(self._places.results), self._attempt)

    def call(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, object],
        is_task: bool = False,
    ) -> Any:
        """``is_task`` says that the call is the whole of a Dask task."""
        callers = watching.concerned()
        with view.suspended():
            lookup = self._begin(function, args, kwargs, is_task)
            found = lookup and self._find(lookup, args, kwargs)
            observation = self._observe(lookup) if lookup and not found else None
        if lookup and found:
            result = found.value
        elif lookup and observation:
            states, began = lookup.generator_states(), time.monotonic()
            with observation:
                result = function(*args, **kwargs)
            with view.suspended():
                if not self._host.may_be_partial(time.monotonic() - began, bool(observation.watch.children)):
                    self._save(lookup, observation, result, has_drawn=states != lookup.generator_states())
        else:
            return function(*args, **kwargs)
        # Those that wait for a call that ran have seen for themselves what it did.
        for caller in callers:
            caller.inner.append(lookup.dependencies)
        return result

    def flush(self) -> None:
        self.log.flush()
        with suppress(OSError):  # What did not reach the disk is computed again.
            self._store.flush()

    def _begin(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, object], is_task: bool
    ) -> _Lookup | None:
        try:
            return _Lookup(function, args, kwargs, is_task)
        except Exception as error:
            self._cannot_save(
                function, f"its arguments or the globals that it reads cannot be hashed ({error})"
            )
            return None

    def _observe(self, lookup: _Lookup) -> Observation | None:
        try:
            return Observation(
                self._witness, lookup.reach, lookup.roots, _name(lookup.function), is_vouched=True
            )
        except Exception as error:
            self._cannot_save(lookup.function, f"what it reaches cannot be checked ({error})")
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
        found = Dependencies.from_bytes(stored)
        objection: str | None
        if found.needs_own_task and not lookup.is_task:
            objection = "it changes its globals"
        elif found.seeds not in (None, lookup.seeds):
            objection = "the seed of the global random generator differs"
        elif self._has_new_statements(found, attempt):
            objection = "a statement of the script that ran before it changed"
        else:
            objection = (
                self._validity.process_objection(found, self._witness.state.surroundings(found))
                or self._state_objection(lookup, found)
                or self._validity.objection(found, attempt)
            )
        if objection is None:
            lookup.dependencies = found
        elif attempt < self._attempt:
            lookup.objection = lookup.objection or objection
        return objection is None

    def _statements(self) -> str:
        """Empty unless the call is made from the script's top level, by however many steps."""
        frame = (
            sys._current_frames().get(threading.main_thread().ident or 0)
            if not self._witness.is_worker
            else None
        )
        while frame and not (
            frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"
        ):
            frame = frame.f_back
        script = frame and view.booked_code(frame.f_code.co_filename)
        return code_changes.statements_before(script, frame.f_lineno) if frame and script else ""

    def _has_new_statements(self, found: Dependencies, attempt: int) -> bool:
        if not found.statements or found.statements == self._statements():
            return False
        past = self._validity.past
        is_same_code = past.history.code_run_by(attempt) == past.history.code_version(self._attempt)
        was_restarted = bool(past.history.attempt(attempt).restarts)
        return (was_restarted or not is_same_code) and not past.is_vouched_for(attempt)

    def _hidden_state(self, lookup: _Lookup, digests: dict[str, str]) -> dict[str, str]:
        """Of the worker's own attributes, only those count that the user's code has set."""
        authors = self._witness.state.authors
        unkeyed = (label for label in digests if label not in lookup.fingerprint.tokens)
        return {
            label: digests[label]
            for label in unkeyed
            if label.startswith(("global", "class")) or label in authors
        }

    def _add_hidden_state(self, lookup: _Lookup, observation: Observation, found: Dependencies) -> None:
        if state := observation.state:
            if changed := [label for label in state.changed if label not in lookup.fingerprint.tokens]:
                raise CannotCheck(f"it changes {text.some_of(changed, 3)}, so it is not pure")
            found.state = self._hidden_state(lookup, state.before)
            as_imported = self._witness.state.as_imported
            found.as_imported = tuple(
                label for label, own in found.state.items() if as_imported.get(label) == own
            )

    def _state_objection(self, lookup: _Lookup, found: Dependencies) -> str | None:
        """A module that is not imported yet will be as it was imported."""
        if not lookup.reach.has_hidden_state or not found.is_observed:
            return None
        now = self._hidden_state(lookup, StateWatch(self._witness.state, lookup.whole, "").before)
        expected = {
            label: own for label, own in found.state.items() if label in now or label not in found.as_imported
        }
        different = sorted(label for label, _ in now.items() ^ expected.items())
        return f"{different[0]} differs" if different else None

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
            in_key = {os.path.abspath(path) for path in (*args, *kwargs.values()) if isinstance(path, Path)}
            held = [
                *fingerprint.parts.values(),
                *fingerprint.parts.held_strings(),
                *fingerprint.tokens.values(),
            ]
            return self._validity.older.first_release_holds(
                held, set(filter(os.path.isfile, in_key)), attempt
            )

        return self._store.load(first.key(first.file_states()), first.classes, accepts)

    def _save(self, lookup: _Lookup, observation: Observation, result: Any, has_drawn: bool) -> None:
        fingerprint = lookup.fingerprint
        try:
            found = observation.dependencies()
            self._add_hidden_state(lookup, observation, found)
            found.statements = self._statements()
            lookup.dependencies = found
            # Kernels run behind the call's back, so it may have returned what they never wrote.
            if cause := self._host.gpu_error():
                raise CannotCheck(f"its work on the GPU ended in {cause}")
            found.seeds = lookup.seeds if has_drawn else None
            if changed := fingerprint.changes():
                if not (lookup.is_task and fingerprint.are_task_copies(changed)):
                    labels = [_described(lookup.function, label) for label in changed if label != FUNCTION]
                    raise CannotCheck(
                        f"it changes its {text.some_of(labels or ['own state'], 3)}, so it is not pure"
                    )
                found.needs_own_task = True
            self._store.save(fingerprint.key, result, fingerprint.parts.classes, found.to_bytes())
        except CannotCheck as error:
            self._cannot_save(lookup.function, str(error))
        except Exception as error:
            self._cannot_save(lookup.function, getattr(error, "strerror", None) or repr(error))
        else:
            self._log(lookup, "saved")

    def _log(self, lookup: _Lookup, outcome: Fate) -> None:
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
