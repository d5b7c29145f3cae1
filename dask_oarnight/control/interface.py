"""What the front doors may ask of a run, wherever it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from dask_oarnight.control.actions import Resumption
from dask_oarnight.control.revision import Revision
from dask_oarnight.errors import Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking.state import RunState


class RunControl(ABC):
    """``catalog.open_run`` gives the implementation for a folder."""

    # In seconds, between two questions of someone who follows the run.
    longest_pause: int

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    @abstractmethod
    def refresh(self) -> RunState:
        """Bring the run up to date with its batch system."""

    @abstractmethod
    def glance(self) -> RunState:
        """The state as far as it is known without writing anything or reaching another site."""

    @abstractmethod
    def status(self) -> Status:
        """The status now. This machine concludes nothing from it."""

    @abstractmethod
    def try_booking(self) -> RunState | None:
        """Book a run that waits in the backlog, if this machine can."""

    @abstractmethod
    def update_logs(self, pattern: str) -> None:
        """Make sure that the folder has all that these logs hold."""

    @abstractmethod
    def is_within_reach(self) -> bool:
        """False for a run that only another cluster with the same home can act on."""

    @abstractmethod
    def cancel(self) -> bool:
        """Stop the run for good. Returns whether there was anything to stop."""

    @abstractmethod
    def check_commands_left(self) -> None:
        """Refuse, if this is a sweep that is known to have nothing left to start."""

    @abstractmethod
    def resume(self, wish: Resumption) -> tuple[RunState, str]:
        """Book one more attempt. Returns the run's new state and the receipt."""

    @abstractmethod
    def change(self, revision: Revision, may_give_up: bool) -> tuple[RunState, str]:
        """For a run that waits. Returns its new state and the receipt. Raises ``JobAtStake`` unless ``may_give_up``."""

    @abstractmethod
    def again(self, revision: Revision) -> tuple[RunState, str]:
        """Book a new run with this one's code. Returns its state and the receipt."""

    @abstractmethod
    def results_at_stake(self, for_update: bool) -> str | None:
        """What freezing today's code would set aside. Refuses as ``update`` would, or else as ``resume`` would."""

    @abstractmethod
    def update(self, keep_results: bool, redefined: Program | None = None) -> tuple[RunState, str]:
        """Freeze the code again, and keep the job. Returns the run's new state and the receipt."""

    @abstractmethod
    def program(self) -> Program:
        """What the run runs, with this machine's paths."""

    @abstractmethod
    def bring_outcome(self) -> History:
        """Make sure that the folder has what the function returned or raised, by the history that comes back."""

    @abstractmethod
    def import_roots(self) -> list[str]:
        """Where this machine has the modules that the run used, the live ones first."""

    @abstractmethod
    def remove(self) -> list[str]:
        """Returns the places where the user's own files were kept."""

    @abstractmethod
    def recorded(self) -> dict[str, Any]:
        """What ``current_run().record()`` has kept so far."""

    @abstractmethod
    def report(self, problems: list[str]) -> str:
        """The report's HTML."""

    @abstractmethod
    def command_counts(self, state: RunState) -> object:
        """What became of a sweep's commands, as JSON. None if that cannot be known now."""

    @abstractmethod
    def command_story(self, state: RunState) -> list[str]:
        """The same in words."""

    @abstractmethod
    def fetch(self) -> Iterator[str]:
        """Bring back the files that the run wrote. Yields the account of it."""

    @abstractmethod
    def live_cluster(self) -> Started:
        """The addresses of the running attempt."""

    def check_has_dask(self, started: Started | None) -> None:
        if not self.folder.request.dask or (started and not started.scheduler):
            raise Refused(
                f"Run {self.folder.id} has no Dask, and so no cluster or dashboard. Follow it with 'oarnight logs -f'."
            )

    @abstractmethod
    def serve_dashboard(self, port: int, print_only: bool, say: Callable[[str], None]) -> None:
        """Hold a tunnel open until the job ends."""
