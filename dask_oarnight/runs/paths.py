"""The name of every file that is stored. They are part of the format: see ``docs/run-folder.md``."""

from functools import cached_property
from pathlib import Path

# In each version of the code.
MANIFEST = "manifest.json"
# Among the files that were brought to a site, at their root: the git commit that they came from.
BROUGHT_COMMIT = ".oarnight-commit"
# Marks, among the results, a run that calls a checkpointed function.
CHECKPOINTED_MARK = "used"


def log_tail(log: Path) -> Path:
    """The latest end of a log that has reached its limit, while its process runs."""
    return log.with_suffix(".tail")


def cells_beside(value: Path) -> Path:
    """What the table shows of a function's pickled value."""
    return value.with_suffix(".json")


class StatePaths:
    """The state directory."""

    def __init__(self, root: Path) -> None:
        self.runs = root / "runs"
        self.bad_nodes = root / "bad-nodes"
        self.local_jobs = root / "local-jobs"
        # Links with plain names to runs' launchers, for batch systems that take no others.
        self.hooks = root / "hooks"
        # Claims that keep apart the starts of scripts.
        self.starts = root / "starts"
        # The users' files from runs that were removed.
        self.kept = root / "kept"
        # A mark for each completed run that was removed while others named it in ``after``.
        self.completed = root / "completed"
        # By a digest of its name: a file as old as the last booking that was refused.
        self.refused = root / "refused"
        # At a site: what each run brought from the user's machine.
        self.work = root / "work"
        # Builds of the observer library.
        self.observer = root / "observer"
        # Our own scripts, which are booked like the user's.
        self.drivers = root / "drivers"
        self.probe = root / "verify" / "probe.py"

    def run(self, run_id: str) -> "RunPaths":
        return RunPaths(self.runs / run_id)

    def brought_files(self, run_id: str) -> Path:
        """At a site: stands for the root of the user's machine."""
        return self.work / run_id / "root"

    def brought_list(self, run_id: str) -> Path:
        """At a site: the size and date of each file that was brought."""
        return self.work / run_id / "shipped.json"

    def hidden(self, run_id: str, purpose: str = "") -> "RunPaths":
        """A run's folder while it is being made or removed."""
        return RunPaths(self.runs / f".{run_id}{purpose}")


class CallPaths:
    """The folder of a frozen function: a temporary one while it is booked, then one in each version of the code."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.outline = directory / "function.py"
        self.function = directory / "function.pickle"
        # The lines of the cells and files that define it.
        self.texts = directory / "texts.json"
        # Only while it is booked: the run keeps them once, for all versions.
        self.arguments = directory / "arguments.pickle"
        self.parameters = directory / "parameters.json"

    @classmethod
    def of_version(cls, code: Path) -> "CallPaths":
        return cls(code / "call")

    @property
    def code(self) -> list[Path]:
        return [self.outline, self.function, self.texts]


class _Name:
    """A name in a run's folder."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, paths: "RunPaths", owner: type) -> Path:
        return paths.path / self.name


class RunPaths:
    """One run's folder."""

    record_file = _Name("run.json")
    request_file = _Name("request.json")
    dask_settings = _Name("dask.json")
    arguments_file = _Name("arguments.pickle")
    launcher = _Name("launch")
    environment = _Name("environment")
    # The variables that a shell cannot carry.
    odd_variables = _Name("environment.json")
    prologue = _Name("prologue")
    certificate = _Name("tls.pem")
    dashboard_token = _Name("dashboard-token")
    events = _Name("events")
    claims = _Name("claims")
    attempts = _Name("attempts")
    code_versions = _Name("code")
    results = _Name("results")
    campaign = _Name("campaign")
    # For stage_out: a mark for each folder at the top of scratch, and the files that were put among others.
    placed = _Name("placed")
    # Also for stage_out: what each node brought home.
    copy_lists = _Name("copies")
    report = _Name("report.html")
    recorded = _Name("recorded")
    # A claim that ``change`` holds, and that a job waits for as it starts.
    changing = _Name("changing")
    # The run's part of the table, once it is removed; in a mirror, as its site last gave it.
    rows_file = _Name("rows.json")
    # In a mirror: what was sent to the site, and what has come back.
    order = _Name("order.json")
    outline = _Name("function.py")
    shipment = _Name("shipment.tar")
    fetch_ledger = _Name("fetched.json")
    sent_list = _Name("sent.json")
    provenance_file = _Name("provenance.json")

    def __init__(self, path: str | Path) -> None:
        # Listing thousands of runs is dominated by pathlib, so the hot paths use strings.
        self._root = str(path)

    def __str__(self) -> str:
        return self._root

    @classmethod
    def own_names(cls) -> set[str]:
        """Anything else in the folder holds the user's files."""
        return {entry.name for entry in vars(RunPaths).values() if isinstance(entry, _Name)}

    @cached_property
    def path(self) -> Path:
        return Path(self._root)

    @property
    def state_directory(self) -> Path:
        return self.path.parent.parent

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def output(self) -> Path:
        """What a campaign's commands printed."""
        return self.path / "output"

    @property
    def fetched(self) -> Path:
        """In a mirror: the files from the site that have no place in the project."""
        return self.path / "fetched"

    @property
    def mirrored_events(self) -> Path:
        """In a mirror: a copy of every event at the site."""
        return self.events / "mirror.jsonl"

    def all_logs(self, pattern: str) -> list[Path]:
        """Without the first rank's, which is a link to the script's."""
        return sorted(path for path in self.attempts.glob(f"*/logs/{pattern}") if not path.is_symlink())

    def code(self, version: int) -> Path:
        return self.code_versions / str(version)

    def attempt(self, number: int) -> Path:
        return self.attempts / str(number)

    def logs(self, number: int) -> Path:
        return self.attempt(number) / "logs"

    def log(self, number: int, writer: str) -> Path:
        return self.logs(number) / f"{writer}.log"

    def plan(self, number: int) -> Path:
        return self.attempt(number) / "plan.json"

    def progress_file(self, number: int) -> Path:
        return self.attempt(number) / "progress.json"

    def metrics(self, number: int) -> Path:
        return self.attempt(number) / "metrics.json"

    def script_error(self, number: int) -> Path:
        return self.attempt(number) / "error.json"

    def returned(self, number: int, version: int) -> Path:
        """A function's value. After a hold, one attempt runs several versions of the code."""
        return self.attempt(number) / f"value-{version}.pickle"

    def hardware(self, number: int) -> Path:
        return self.attempt(number) / "hardware"

    def raised(self, number: int, version: int) -> Path:
        return self.attempt(number) / f"exception-{version}.pickle"

    def autosaved(self, results: str) -> Path:
        """Within that folder of results."""
        return self.results / results / "autosave"

    def all_autosaved(self) -> list[Path]:
        return list(self.results.glob("*/autosave"))

    def autosave_summary_file(self, number: int) -> Path:
        return self.attempt(number) / "autosave.json"

    def package_table(self, number: int) -> Path:
        """A digest of each installed package, as the attempt's script started."""
        return self.attempt(number) / "packages.json"

    def calls(self, number: int) -> Path:
        return self.attempt(number) / "calls"

    def writes(self, number: int) -> Path:
        """The files that the attempt changed, and when its other programs were alive."""
        return self.attempt(number) / "writes"

    def cut_short(self, number: int) -> Path:
        """Holds a mark for each process whose child was told to wrap up."""
        return self.attempt(number) / "cut-short"

    def journal_reserve(self, number: int) -> Path:
        return self.attempt(number) / "journal-reserve"

    def taken_mark(self, number: int) -> Path:
        """A job has started for this attempt, or no longer may."""
        return self.attempt(number) / "taken"

    def presence(self, number: int) -> Path:
        """In a job that the user holds: a claim that lasts as long as the attempt's processes."""
        return self.attempt(number) / "presence"

    def update_log(self, number: int) -> Path:
        return self.attempt(number) / "updates"

    def script_stack(self, number: int) -> Path:
        """Where the script's process writes its stacks when it is asked to."""
        return self.attempt(number) / "script-stack"

    def hook_mark(self, number: int) -> Path:
        """The attempt's hook has fired, so its supervisor can count on it."""
        return self.attempt(number) / "hook-works"

    def notified_mark(self, number: int, moment: str, target: int) -> Path:
        return self.attempt(number) / f"notified-{moment}-{target}"
