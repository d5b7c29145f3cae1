"""A run at another site."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.checks import preflight
from dask_oarnight.control import removal
from dask_oarnight.control.actions import Resumption
from dask_oarnight.control.interface import RunControl
from dask_oarnight.control.revision import Revision
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.freezing import commits
from dask_oarnight.freezing.program import Program
from dask_oarnight.runs import files
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.paths import RunPaths, StatePaths
from dask_oarnight.runs.states import Status
from dask_oarnight.sites import fetching, mirror, shipment
from dask_oarnight.sites.protocol import Booking, Commands
from dask_oarnight.tracking.state import RunState

_MOST_FILES_NAMED = 50


class RemoteRun(RunControl):
    """Its folder is a mirror, and each action is a question to its site."""

    longest_pause = 20

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._frontend = mirror.frontend_of(folder)

    def refresh(self) -> RunState:
        state = self.glance()
        mirror.refresh_live([state], [])
        return state

    def glance(self) -> RunState:
        return RunState(self.folder, self.folder.history())

    def status(self) -> Status:
        return self.refresh().status

    def try_booking(self) -> None:
        """The site's own jobs do."""

    def update_logs(self, pattern: str) -> None:
        mirror.refresh([self.folder], pattern)

    def is_within_reach(self) -> bool:
        return True

    def cancel(self) -> bool:
        stopped = self._frontend.ask("cancel", run_id=self.folder.id)
        mirror.refresh([self.folder])
        return bool(stopped)

    def check_commands_left(self) -> None:
        """Only the site has the commands' journals."""

    def resume(self, wish: Resumption) -> tuple[RunState, str]:
        ask = self._ask_with_code if wish.update_code else self._ask
        return self._absorb(ask("resume", **asdict(wish)))

    def change(self, revision: Revision, may_give_up: bool) -> tuple[RunState, str]:
        answer = self._ask("change", revision=asdict(revision), may_give_up=may_give_up)
        # The archive goes with the options of the booking, so the run is no longer moved to another site.
        self.folder.shipment.unlink(missing_ok=True)
        self._settle(self.folder, revision, answer)
        self.folder.reread()
        return self.glance(), answer["receipt"]

    def again(self, revision: Revision) -> tuple[RunState, str]:
        answer, old = self._ask("again", revision=asdict(revision)), self.folder
        paths, run_id = StatePaths(old.state_directory), answer["record"]["id"]
        (draft := paths.hidden(run_id)).path.mkdir(mode=0o700)
        shared = (
            old.order,
            old.outline,
            old.arguments_file,
            old.request_file,
            old.sent_list,
            old.fetch_ledger,
        )
        for path in filter(Path.exists, shared):
            shutil.copy(path, draft.path)
        self._settle(draft, revision, answer)
        new = RunFolder(draft.path.rename(paths.run(run_id).path))
        return RunState(new, new.history()), answer["receipt"]

    def _settle(self, paths: RunPaths, revision: Revision, answer: Booking) -> None:
        mirror.absorb(paths, answer["picture"])
        files.publish_json(paths.request_file, files.read_json(paths.request_file) | revision.options)
        remote = {"frontend": asdict(self._frontend), "directory": answer["directory"]}
        files.publish_json(paths.record_file, answer["record"] | {"remote": remote})

    def results_at_stake(self, for_update: bool) -> str | None:
        if not any(self.folder.task_counts(job.number).saved for job in self.refresh().history.jobs):
            return None
        words: str | None = self._ask_with_code("results_at_stake", for_update=for_update)
        return words

    def update(self, keep_results: bool, redefined: Program | None = None) -> tuple[RunState, str]:
        if redefined:
            return self._redefine(keep_results, redefined)
        answer = self._ask_with_code("update", keep_results=keep_results)
        # A waiting run could otherwise be moved to another site with the code of its booking.
        if self.folder.shipment.exists():
            program = self.program()
            shipment.renew(self.folder.shipment, self._code(program), self._commit(program))
        return self._absorb(answer)

    def _redefine(self, keep_results: bool, program: Program) -> tuple[RunState, str]:
        program = replace(program, code_path=program.import_roots())
        answer = self._ask_with_code("redefine", program, keep_results=keep_results, sent=program.to_json())
        stored = files.read_json(self.folder.order)
        stored["order"]["program"] = program.to_json()
        # The archive has the old function, so the run is no longer moved to another site.
        self.folder.shipment.unlink(missing_ok=True)
        files.publish_json(self.folder.order, stored)
        shutil.copy(program.call.outline, self.folder.outline)
        return self._absorb(answer)

    def program(self) -> Program:
        program = mirror.program_of(self.folder)
        return replace(program, argv=[program.argv[0], *self.folder.arguments])

    def bring_outcome(self) -> History:
        # It may have been resumed at the site since. What has come home is good without a network.
        with suppress(BackendDown):
            mirror.refresh([self.folder])
        history = self.folder.history()
        path = self.folder.outcome_file(history)
        if path and not path.exists():
            with tempfile.TemporaryFile() as archive:
                self._ask("outcome", receive=archive, attempt=history.decisive.number, name=path.name)
                path.parent.mkdir(parents=True, exist_ok=True)
                for _, _, content in shipment.members(archive):
                    with shipment.whole(), files.publishing(path) as copy:
                        shutil.copyfileobj(content, copy)
        return history

    def import_roots(self) -> list[str]:
        return self.program().code_path

    def _ask(self, operation: str, send: Path | None = None, **arguments: Any) -> Any:
        return self._frontend.ask(operation, send=send, run_id=self.folder.id, **arguments)

    def _code(self, program: Program) -> list[str]:
        _, code = shipment.code_of(program, self.folder.state_directory)
        # A path that does not exist here is the site's own.
        frozen = [path for path in self.folder.request.freeze if os.path.isabs(path) and os.path.exists(path)]
        return [*code, *(found for path in frozen for found in shipment.files_under(path))]

    def _commit(self, program: Program) -> str:
        return commits.of_program(program, self.folder.state_directory) or ""

    def _ask_with_code(self, operation: str, redefined: Program | None = None, **arguments: Any) -> Any:
        program = redefined or self.program()
        if not program.function:
            preflight.parse_script(program.script)
        # The site keeps the function that it has, unless it gets another.
        function = map(str, redefined.call.code) if redefined else ()
        code = self._code(program)
        with tempfile.NamedTemporaryFile() as archive:
            shipment.pack([*code, *function], archive, self._commit(program))
            archive.flush()
            answer = self._ask(operation, Path(archive.name), **arguments)
        if operation != "results_at_stake":
            shipment.note_sent(self.folder, code)
        return answer

    def _absorb(self, answer: Booking) -> tuple[RunState, str]:
        mirror.absorb(self.folder, answer["picture"])
        return self.glance(), answer["receipt"]

    def remove(self) -> list[str]:
        from dask_oarnight.sites import results

        places = []

        def remove_at_site() -> object:
            if there := self._frontend.ask("remove", run_id=self.folder.id):
                places.append(f"{self.folder.record.site}:{there}")
            # The site has kept them too, so they are now final.
            return results.final_rows(self.folder)

        return removal.remove_folder(self.folder, remove_at_site) + places

    def recorded(self) -> dict[str, Any]:
        return dict(self._ask("recorded"))

    def report(self, problems: list[str]) -> str:
        return str(self._frontend.ask("report", run_id=self.folder.id))

    def _commands(self) -> Commands:
        try:
            answer: Commands = self._frontend.ask("commands", run_id=self.folder.id)
        except BackendDown:
            return Commands(json=None, story=[])
        return answer

    def command_counts(self, state: RunState) -> object:
        return self._commands()["json"]

    def command_story(self, state: RunState) -> list[str]:
        return self._commands()["story"]

    def fetch(self) -> Iterator[str]:
        self.update_logs("*.log")
        if self.folder.record.function and self.bring_outcome().status is Status.COMPLETED:
            yield f"The function's value is here: Run.get({self.folder.id!r}).result()"
        number = 0
        for line, is_file in fetching.fetch(self.folder):
            number += is_file
            if number <= _MOST_FILES_NAMED:
                yield line
        site = self.folder.record.site
        yield f"Fetched {text.count(number, 'file')} from {site}." if number else "Nothing is new."

    def live_cluster(self) -> Started:
        record = self.folder.record
        raise Refused(f"Run {record.id} is at {record.site}. Connect to it from that site's frontend.")

    def serve_dashboard(self, port: int, print_only: bool, say: Callable[[str], None]) -> None:
        from dask_oarnight.sites import tunnel

        state = self.refresh()
        self.check_has_dask(state.history.current.started)
        if (status := state.status) is not Status.RUNNING:
            raise Refused(f"Run {self.folder.id} is {status}: it has a dashboard only while it is RUNNING.")
        tunnel.to_site(self._frontend, self.folder.id, port, print_only, say)
