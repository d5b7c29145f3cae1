"""Puts together all that a call rests on: what it was seen to do, and what its process held before."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from dask_oarnight import text
from dask_oarnight.freezing import view
from dask_oarnight.observer.records import ABSENT, Kind
from dask_oarnight.runs.past import Past
from dask_oarnight.saving.dependencies import caches, handles, variables, watching
from dask_oarnight.saving.dependencies.evidence import Evidence, Inheritance
from dask_oarnight.saving.dependencies.lasting_state import NO_REACH, LastingState, Reach, StateWatch
from dask_oarnight.saving.dependencies.places import Places
from dask_oarnight.saving.dependencies.stored import Dependencies, Use
from dask_oarnight.saving.dependencies.validity import Validity
from dask_oarnight.saving.dependencies.watching import Watch

# Go's programs load the library, and then make their own system calls.
_GO_NOTE = b"\x04\x00\x00\x00Go\x00\x00"


class CannotCheck(Exception):
    """A saved result of this call could not be trusted. Says what the call did."""


class Witness:
    """What one process remembers from call to call."""

    def __init__(self, places: Places, past: Past, is_worker: bool = False) -> None:
        self.places, self.is_worker = places, is_worker
        self.is_observing = watching.begin()
        variables.follow(is_worker)
        self.validity = Validity(places, past)
        self.modules, self.lists = self.validity.modules, self.validity.lists
        self.state = LastingState()
        self.cache_contents = caches.CacheContents(places.results)
        self.handles = handles.Handles(places, self.modules)
        # Files that are still open, that the user's code may have cached, and that an unknown library may have.
        self.in_handles, self.in_code, self.in_libraries = (Inheritance(self.lists) for _ in range(3))
        self.observations: set[Observation] = set()
        self.cached_variables: set[str] = set()
        # Each is given what was done in no call.
        self.listeners: list[Callable[[Watch], None]] = []
        self._undigested = Watch()

    def inputs_of(self, watch: Watch) -> Evidence:
        return Evidence(watch, self.places, self.modules, only_inputs=True)

    def take_outside(self) -> None:
        """Note what was done in no call: by imports, by the script, or to set up a worker."""
        with watching.lock:
            if done := watching.take_outside():
                self._note_outside(done)

    def _note_outside(self, done: Watch) -> None:
        for listener in self.listeners:
            listener(done)
        self.modules.add_libraries(done)
        self.in_code.blindness = self.in_code.blindness or done.blindness
        # What the script writes through its own handles is its own business.
        self.in_handles.add(self.handles.left_by(done, only_readable=not self.is_worker))
        if self.is_worker:
            self.in_libraries.blindness = self.in_libraries.blindness or done.blindness
        for path, touch in done.files.items():
            if touch.last_read and not self.modules.is_installed(path):
                self._undigested.files.pop(path, None)
                self._undigested.add_file(touch.last_read._replace(kind=Kind.READ), is_shared=False)

    def settle_outside(self) -> None:
        """Digesting a script's files is dear, so it waits until some call may have cached them."""
        with watching.lock:
            if self._undigested.files:
                read = [entry for entry in self.inputs_of(self._undigested).files if entry.stamp.is_file]
                self.in_code.add(read)
                self.in_libraries.add(read if self.is_worker else ())
                self._undigested = Watch()


class Observation:
    """A context manager around one call. Making it raises if the state that the call reaches cannot be hashed.

    ``roots`` is the call's code, if lasting state is to be watched. With ``is_vouched``, it is checkpointed.
    """

    def __init__(
        self, witness: Witness, reach: Reach, roots: Iterable[object] | None, name: str, is_vouched: bool
    ) -> None:
        self._witness, self._reach, self._is_vouched = witness, reach, is_vouched
        self.watch = Watch()
        witness.modules.refresh()
        self.state = None if roots is None else StateWatch(witness.state, roots, name)
        self._set_up, self._directory = witness.state.set_up, os.getcwd()
        self._variables = variables.settled()

    def __enter__(self) -> "Observation":
        self._witness.observations.add(self)
        if self.state:
            self.state.__enter__()
        self.watch.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.watch.__exit__()
        if self.state:
            self.state.__exit__()
        witness = self._witness
        # Later calls rest on this, even if the call failed.
        try:
            with view.suspended():
                witness.take_outside()
                witness.modules.add_libraries(self.watch)
                witness.in_handles.add(witness.handles.left_by(self.watch))
                self._bequeath()
                for cache in self.state.users_caches if self.state else ():
                    witness.cache_contents.look(cache)
        except Exception as error:  # It would surface in the user's code.
            witness.in_handles.blindness = f"an earlier call's files could not be checked ({error})"
        witness.observations.discard(self)

    def _bequeath(self) -> None:
        witness = self._witness
        may_have_cached = self.watch.has_derived_variable or (self.state and self.state.may_have_cached)
        heirs = [witness.in_code] if may_have_cached else []
        heirs += [witness.in_libraries] if self._reach.has_unknown_library else []
        if heirs and (self.watch.files or self.watch.listed or self.watch.blindness):
            inputs = witness.inputs_of(self.watch)
            for heir in heirs:
                heir.add([*inputs.files, *inputs.folders])
                heir.blindness = heir.blindness or self.watch.blindness
        if heirs:
            witness.cached_variables.update(self._variables_read())

    def dependencies(self) -> Dependencies:
        """Once the call has ended. Raises ``CannotCheck``."""
        watch, witness = self.watch, self._witness
        self._require_all_seen()
        found = Dependencies(is_observed=True, set_up=self._set_up)
        found.caches = tuple(map(caches.name_of, self.state.users_caches)) if self.state else ()
        if changed := caches.objection(witness.places.results, found.caches):
            raise CannotCheck(changed)
        effect = watch.effect
        if watch.files or watch.listed:
            evidence = Evidence(watch, witness.places, witness.modules)
            logs = handles.log_files()
            found.files = [entry for entry in evidence.files if entry.path not in logs]
            found.folders, effect = evidence.folders, effect or evidence.effect
            self._require_no_file_of_the_job(found)
            if watch.used_relative_path and (found.files or found.folders):
                found.directory = self._directory
        if not self._is_vouched:
            self._require_no_effect(effect)
        self._require_no_open_handle(found)
        if self._is_vouched:
            # A lazy dataset's key holds only its file's name.
            own = {entry.path for entry in found.files}
            found.files += [entry for entry in witness.handles.readable() if entry.path not in own]
        found.inherited = self._inherited()
        self._add_variables(found)
        found.modules = (witness.modules.record(),)
        for inner in reversed(watch.inner):
            found.include(inner)
        return found

    def _require_all_seen(self) -> None:
        watch, state = self.watch, self.state
        if watch.blindness:
            raise CannotCheck(watch.blindness)
        for program in watch.programs:
            with suppress(OSError), open(program, "rb") as file:  # One that is gone has an entry that fails.
                if _GO_NOTE in file.read(4096):
                    raise CannotCheck(
                        f"it starts {os.path.basename(program)}, which makes its own system calls"
                    )
        if state and state.failure:
            raise CannotCheck(f"the globals that it reaches cannot be hashed ({state.failure})")
        if state and state.changed and not self._is_vouched:
            raise CannotCheck(f"it changes {text.some_of(state.changed, 3)}")
        if self._witness.state.set_up != self._set_up:
            raise CannotCheck("client.run or a plugin changed its worker as it ran")

    def _require_no_file_of_the_job(self, found: Dependencies) -> None:
        """A program can read the job's id unseen. Its file would then be in the wrong place for a later job."""
        for entry in found.files if self.watch.programs else ():
            name = self._witness.places.shown(entry.path)
            if entry.use is not Use.READ and entry.stamp.is_file and variables.names_the_job(name):
                raise CannotCheck(f"its program writes {name}, which is named after the job")

    def _require_no_effect(self, effect: str | None) -> None:
        if effect:
            raise CannotCheck(effect)
        if self.watch.has_set_variable:
            raise CannotCheck("it sets an environment variable")
        if os.getcwd() != self._directory:
            raise CannotCheck("it changes the working directory")
        if not self.watch.inner and any(map(watching.is_at_work, self.watch.children)):
            raise CannotCheck(watching.LEAVES_A_PROCESS)

    def _require_no_open_handle(self, found: Dependencies) -> None:
        """Nothing shows whether it wrote through one."""
        written = {os.path.basename(entry.path) for entry in found.files if entry.stamp.size != ABSENT}
        for handle in self._witness.handles.writable():
            is_log = handle.name in map(os.path.realpath, handles.log_files())
            is_vouched = self._is_vouched and (
                handle.name == handles.CONNECTION or handle.flags & os.O_APPEND
            )
            can_reach = self._reach != NO_REACH or os.path.basename(handle.name) in written
            if can_reach and not is_log and not is_vouched:
                raise CannotCheck(f"{self._witness.places.shown(handle.name)} stays open in its process")

    def _inherited(self) -> tuple[str, ...]:
        witness, reach = self._witness, self._reach
        keepers = []
        # A key holds the globals themselves, so only what they hide can be stale.
        if reach.has_cache or reach.has_hidden_state or (reach != NO_REACH and not self._is_vouched):
            keepers.append(witness.in_code)
        if reach.has_unknown_library:
            keepers.append(witness.in_libraries)
        if self._reads_derived_variable():
            keepers = [witness.in_code, witness.in_libraries]
        if keepers:
            if witness.is_worker or witness.in_code in keepers:
                witness.settle_outside()
            for other in witness.observations.copy():
                other._bequeath()
            self.watch.variables.update(witness.cached_variables)
        sources = [witness.in_handles, *keepers]
        for source in sources:
            if source.blindness:
                raise CannotCheck(f"it may use a cache of earlier work that went unseen: {source.blindness}")
        return tuple(
            name for source in (keepers if self._is_vouched else sources) if (name := source.record())
        )

    def _reads_derived_variable(self) -> bool:
        is_whole_environment = self.watch.environment_copies or self.watch.programs
        return bool(
            variables.derived if is_whole_environment else variables.derived & self.watch.variables.keys()
        )

    def _variables_read(self) -> set[str]:
        """To copy the environment reads each variable once."""
        watch = self.watch
        copies = watch.environment_copies
        names = {name for name, times in watch.variables.copy().items() if times > copies}
        asked_for = (
            set() if self._is_vouched else {name for name in names if watch.users_variables[name] > copies}
        )
        return {name for name in names if name in asked_for or not variables.describes_the_job(name)}

    def _add_variables(self, found: Dependencies) -> None:
        watch, values = self.watch, self._variables
        found.variables = {
            name: variables.digest(values.get(name)) for name in sorted(self._variables_read())
        }
        # Compiled code reads the environment unseen.
        if watch.environment_copies or watch.programs or self._reach.has_unknown_library:
            own = {name: variables.digest(value) for name, value in values.items()}
            own = {name: digest for name, digest in own.items() if not variables.describes_the_job(name)}
            found.environment = self._witness.lists.put(own | dict.fromkeys(watch.own_variables))
