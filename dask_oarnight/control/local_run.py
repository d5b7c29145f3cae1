"""A run of this site. What is heavy is imported on use, to keep ``status`` quick."""

from collections.abc import Callable, Iterator
from typing import Any

from dask_oarnight.booking import backlog
from dask_oarnight.booking.receipt import receipt, update_receipt, what_starts_again
from dask_oarnight.control import actions, new_code, removal
from dask_oarnight.control.interface import RunControl
from dask_oarnight.control.revision import Revision
from dask_oarnight.errors import OARNightError, Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking.onlooker import Onlooker, backend_of
from dask_oarnight.tracking.refresh import read_status, refresh_status
from dask_oarnight.tracking.state import RunState


class LocalRun(RunControl):
    """Its folder is the run itself, and its batch system answers here."""

    longest_pause = 60

    def refresh(self) -> RunState:
        self.folder.reread()
        return refresh_status(self.folder)

    def glance(self) -> RunState:
        self.folder.reread()
        return read_status(self.folder)

    def status(self) -> Status:
        return self.glance().status

    def try_booking(self) -> RunState | None:
        try:
            return backlog.book_waiting(self.folder)
        except OARNightError:
            return None

    def update_logs(self, pattern: str) -> None:
        """The nodes write them in the folder itself."""

    def is_within_reach(self) -> bool:
        return not Onlooker(backend_of(self.folder)).is_foreign(self.folder.history())

    def cancel(self) -> bool:
        return actions.cancel(self.folder)

    def check_commands_left(self) -> None:
        from dask_oarnight.campaigns.ledger import check_something_is_left

        check_something_is_left(self.refresh())

    def resume(self, wish: actions.Resumption) -> tuple[RunState, str]:
        state, notes = actions.resume(self.folder, wish)
        return state, receipt(state, [*notes, what_starts_again(self.folder)])

    def change(self, revision: Revision, may_give_up: bool) -> tuple[RunState, str]:
        from dask_oarnight.control.changing import change

        state, notes = change(self.folder, revision, may_give_up)
        return state, "Changed " + receipt(state, notes).partition(" ")[2]

    def again(self, revision: Revision) -> tuple[RunState, str]:
        from dask_oarnight.control.again import again

        state, notes = again(self.folder, revision)
        return state, receipt(state, notes)

    def results_at_stake(self, for_update: bool) -> str | None:
        return new_code.results_at_stake(self.folder, self.ready_for_new_code(for_update).history)

    def ready_for_new_code(self, for_update: bool) -> RunState:
        state = self.refresh()
        if for_update:
            new_code.check_updatable(state)
        else:
            actions.check_resumable(state, update_code=True)
        return state

    def update(self, keep_results: bool, redefined: Program | None = None) -> tuple[RunState, str]:
        state, notes = new_code.update(self.folder, keep_results, redefined)
        return state, update_receipt(state, notes)

    def program(self) -> Program:
        return new_code.current_program(self.folder, self.folder.history())

    def bring_outcome(self) -> History:
        return self.folder.history()

    def import_roots(self) -> list[str]:
        history = self.folder.history()
        snapshot = Snapshot(self.folder.code(history.code_run_by(history.decisive.number)))
        return [*snapshot.import_roots, *map(snapshot.frozen, snapshot.import_roots)]

    def remove(self) -> list[str]:
        from dask_oarnight.report import rows

        return removal.remove(self.folder, lambda: rows.of_run(self.folder, self.folder.history(), []))

    def recorded(self) -> dict[str, Any]:
        from dask_oarnight.report import rows

        return rows.recorded_values(self.folder, self.folder.history())

    def report(self, problems: list[str]) -> str:
        from dask_oarnight.report.page import render

        return render(refresh_status(self.folder, problems))

    def command_counts(self, state: RunState) -> object:
        from dask_oarnight.campaigns.ledger import Ledger

        return Ledger(self.folder, state.history).to_json()

    def command_story(self, state: RunState) -> list[str]:
        from dask_oarnight.campaigns.ledger import Ledger

        return list(Ledger(self.folder, state.history).story())

    def fetch(self) -> Iterator[str]:
        record = self.folder.record
        yield f"Run {record.id} ran on this site: its files are already in {record.directory}."

    def live_cluster(self) -> Started:
        state = self.glance()
        started = state.history.current.started
        self.check_has_dask(started)
        if state.status is not Status.RUNNING or not started:
            raise Refused(
                f"Run {self.folder.id} is {state.status}: it has a cluster only while it is RUNNING."
            )
        return started

    def serve_dashboard(self, port: int, print_only: bool, say: Callable[[str], None]) -> None:
        from dask_oarnight.control import dashboard

        dashboard.tunnel(self.folder, self.live_cluster(), port, print_only, say)
