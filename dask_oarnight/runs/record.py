"""``run.json``: what is settled about a run when it is created. Only ``change`` alters it."""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class SiteAddress:
    """How another site is reached."""

    site: str
    host: str
    python: str
    state_directory: str | None = None


@dataclass(frozen=True)
class Remote:
    """Where the run itself is, when its folder here is only a mirror."""

    frontend: SiteAddress
    directory: str


@dataclass(kw_only=True)
class RunRecord:
    """Its fields are the file's keys."""

    format: int = FORMAT
    written_by: str = ""
    id: str
    name: str
    experiment: str
    created: float
    # When the user asked, from which "tonight" is counted.
    asked: int = 0
    host: str = ""
    max_attempts: int
    share_night: bool = False
    # The ids of the runs that must complete first.
    after: tuple[str, ...] = ()
    # The hardware clusters that were asked for.
    cluster: str | None = None
    backend: str
    site: str
    timezone: str | None
    # The script's working directory.
    directory: str = ""
    # The script's own. None in a run of an earlier release.
    arguments: list[str] | None = None
    # The name of the function that it calls, if it runs no script.
    function: str | None = None
    # That function's arguments, as cells of the table; and the names of those that are its defaults.
    parameters: dict[str, Any] = field(default_factory=dict)
    defaults: tuple[str, ...] = ()
    # That of the first version of the code. Empty outside a repository; None if only the manifest tells.
    commit: str | None = None
    # The host that booked, for nodes to reach. None if they are this machine.
    frontend: str | None = None
    # Whether we chose the request's interface, and may give it up.
    automatic_interface: bool = False
    # "sweep" or "sacred", with the cores and GPUs that each of its tasks takes.
    campaign: str | None = None
    task_size: tuple[int, int] | None = None
    remote: Remote | None = None

    def to_json(self) -> dict[str, object]:
        """Earlier releases tell a campaign and a mirror by the presence of their keys."""
        absent = [name for name in ("campaign", "task_size", "remote") if getattr(self, name) is None]
        return {name: value for name, value in asdict(self).items() if name not in absent}
