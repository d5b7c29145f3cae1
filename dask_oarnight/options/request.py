"""Every option, declared once. Keywords, flags, YAML keys and the reference page follow from here."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from dask_oarnight import text
from dask_oarnight.errors import BadInput
from dask_oarnight.options import values
from dask_oarnight.options.values import Nodes
from dask_oarnight.planning.durations import MINUTE, parse_duration

STOCK_WORKER = "distributed.cli.dask_worker"
# People write a huge number for "no limit".
_MOST_TRIES = 10**20
# The names of submitit and of sbatch.
_OTHER_TOOLS = {
    "timeout_min time time_min": "walltime, like walltime='60m'",
    "mem mem_gb mem_per_cpu mem_per_gpu": "memory, for each node, like memory='16GB'",
    "cpus_per_task cpus_per_gpu cpus": "cores, for each node",
    "gpus_per_node gpus_per_task num_gpus gres": "gpus, for each node",
    "tasks_per_node ntasks_per_node ntasks nproc_per_node": "ranks_per_node",
    "partition": "queue",
    "begin": "reservation",
    "dependency": "after",
    "setup": "job_script_prologue",
    "teardown": "job_script_epilogue",
    "signal_delay_s": "stop_margin",
    "max_num_timeout requeue": "max_attempts",
    "folder": "state_directory or log_directory",
    "mail_user mail_type": "notify='mail:ADDRESS'",
    "array array_parallelism": "'oarnight sweep', or client.map in one run",
    "exclusive": "one_per_node, or leave cores out for whole nodes",
    "qos constraint comment exclude nodelist wckey additional_parameters": (
        "job_extra_directives, like job_extra_directives=['--qos=long']"
    ),
}


def _option(parse: Callable[[Any], Any], help: str, default: Any = None, stock: bool = False) -> Any:
    """``stock`` marks the arguments of dask-jobqueue's clusters, which its own YAML sections can set."""
    return field(default=default, metadata={"parse": parse, "help": help, "stock": stock})


@dataclass(frozen=True)
class Request:
    """What the user asked for. Durations are in seconds and sizes in bytes."""

    reservation: str = _option(
        values.reservation, "When: tonight, friday night, weekend, earliest, now, +2h, or a date.", "tonight"
    )
    nodes: Nodes = _option(values.node_count, "How many nodes: 8, 4..16, max, or gros:4,grue:1.", Nodes())
    walltime: int | None = _option(parse_duration, "How long: 10:30, 90m, 2 days. Default: the whole night.")
    cores: int | None = _option(values.count, "Cores per node. Default: the whole node.", stock=True)
    memory: int | None = _option(values.memory_size, "Memory for the workers of one node.", stock=True)
    processes: int | None = _option(values.whole(1, 10**4), "Workers per node.", stock=True)
    dask: bool = _option(values.switch, "Start Dask's scheduler and workers. Default: for Python only.", True)
    ranks_per_node: int | None = _option(
        values.whole(1, 10**4), "Run the program this many times on each node, as one group, with no Dask."
    )
    one_per_node: bool = _option(
        values.switch, "Book whole nodes, and run one task or command at a time on each.", False
    )
    cluster: str | None = _option(values.identifier, "Hardware cluster.")
    properties: str | None = _option(values.free_text, "OAR's SQL filter on nodes.")
    gpus: int | None = _option(values.whole(0), "GPUs per node.")
    workers_per_gpu: int = _option(values.whole(1, 1000), "How many workers share each GPU.", 1)
    job_types: tuple[str, ...] = _option(values.each(values.one_line), "OAR job type (-t).", ())
    subnets: int | None = _option(values.whole(0), "Number of slash_22 subnets.")
    queue: str | None = _option(values.queue_name, "Queue.", stock=True)
    project: str | None = _option(values.one_line, "Project to charge.", stock=True)
    backend: str = _option(
        values.choice("auto", "oar", "grid5000", "slurm", "pbs", "local"),
        "Batch system: auto, oar, grid5000, slurm, pbs or local.",
        "auto",
    )
    policy: str | dict[str, object] = _option(
        values.usage_policy, "Usage policy: auto, grid5000, none or a mapping.", "auto"
    )
    booking: str = _option(
        values.choice("auto", "reserve", "batch", "besteffort"),
        "How: auto, reserve, batch or besteffort.",
        "auto",
    )
    max_attempts: int = _option(values.whole(1, _MOST_TRIES), "How many jobs the run may use in all.", 1)
    name: str | None = _option(values.one_line, "Label of the run. Default: the script's stem.")
    experiment: str | None = _option(values.one_line, "Label that groups runs. Default: the script's stem.")
    wait: bool = _option(values.switch, "Stay, follow the log, and exit with the script's status.", False)
    dry_run: bool = _option(values.switch, "Show what would be submitted, and book nothing.", False)
    snapshot: bool = _option(values.switch, "Freeze the code at booking.", True)
    security: bool | dict[str, str] = _option(values.security, "Protect Dask's connections with TLS.", True)
    encryption: bool = _option(
        values.switch, "If false, peers prove themselves by TLS, then talk in the clear.", True
    )
    after: tuple[str, ...] = _option(
        values.each(values.one_line), "Run that must complete before this one's script starts.", ()
    )
    job: str | None = _option(values.job_id, "A job that you already hold: run there now, and book nothing.")
    share_night: bool = _option(
        values.switch, "Pass nodes on to, and take them from, other runs that share.", False
    )
    autosave: bool = _option(
        values.switch, "Let any Dask computation go on where the last attempt stopped.", False
    )
    autosave_budget: int = _option(values.disk_size, "The most disk that autosave may use.", 10 * 10**9)
    inputs: tuple[str, ...] = _option(
        values.each(values.one_line), "File or folder whose change voids saved results.", ()
    )
    freeze: tuple[str, ...] = _option(
        values.each(values.one_line), "File or folder that the night reads as it was booked.", ()
    )
    hold_on_failure: int | None = _option(
        values.limit, "After the script fails, keep the nodes this long for a fix."
    )
    stall_warning: int = _option(
        values.limit, "Warn when nothing has finished or been busy for this long.", 30 * MINUTE
    )
    task_timeout: int | None = _option(values.limit, "End a task that runs longer; it then fails.")
    stop_margin: int | None = _option(values.seconds, "How long before the end the clean stop begins.")
    retry_elsewhere: int | None = _option(
        values.whole(0, _MOST_TRIES),
        "How many other nodes a task tries after any error. Default: 2, after the machine's faults alone.",
    )
    log_limit: int = _option(values.disk_size, "The most disk that an attempt's logs may use.", 500 * 10**6)
    health_check: str | None = _option(values.free_text, "Shell command; a node where it fails gets no work.")
    stage_in: tuple[str, ...] = _option(
        values.each(values.one_line), "Path to copy into each node's scratch.", ()
    )
    stage_out: tuple[str, ...] = _option(
        values.each(values.scratch_pattern), "Pattern under scratch to bring home.", ()
    )
    notify: tuple[str, ...] = _option(
        values.each(values.notification), "mail:ADDRESS, exec:COMMAND or an Apprise URL.", ()
    )
    site: tuple[str, ...] = _option(values.site_names, "A configured site, or any. Default: here.", ())
    state_directory: str | None = _option(
        values.one_line, "Where runs live. Default: $XDG_STATE_HOME/oarnight."
    )

    n_workers: int | None = _option(values.whole(0), "Number of workers; sets nodes when that is absent.")
    resource_spec: str | None = _option(
        values.one_line, "One node's share, in OAR's or PBS's -l syntax.", stock=True
    )
    memory_per_core_property_name: str | None = _option(
        values.identifier, "OAR property through which memory selects nodes.", stock=True
    )
    account: str | None = _option(values.one_line, "Account to charge; it wins over project.", stock=True)
    job_cpu: int | None = _option(values.count, "Cores to book on each node, if not cores.", stock=True)
    job_mem: str | None = _option(
        values.one_line, "Memory to book on each node, in Slurm's syntax.", stock=True
    )
    job_name: str | None = _option(values.one_line, "Start of the batch job's name.")
    job_extra_directives: tuple[str, ...] = _option(
        values.each(values.shell_words), "Further option for oarsub, sbatch or qsub.", (), stock=True
    )
    job_directives_skip: tuple[str, ...] = _option(
        values.each(values.one_line), "Leave out our batch options that hold this text.", (), stock=True
    )
    job_script_prologue: tuple[str, ...] = _option(
        values.each(values.free_text),
        "Shell line to run on each node before the script and the workers.",
        (),
        stock=True,
    )
    job_script_epilogue: tuple[str, ...] = _option(
        values.each(values.free_text),
        "Shell line to run on each node after its workers have ended.",
        (),
        stock=True,
    )
    shebang: str = _option(values.shebang, "Shell that runs the prologue.", "#!/usr/bin/env bash", stock=True)
    python: str | None = _option(values.one_line, "Interpreter for the night. Default: this one.", stock=True)
    interface: str | None = _option(values.one_line, "Network interface for Dask, like ib0.", stock=True)
    protocol: str | None = _option(values.one_line, "Dask protocol. Default: tls, or tcp without security.")
    nanny: bool = _option(values.switch, "Restart a worker that dies.", True)
    death_timeout: int = _option(
        values.seconds, "How long a worker waits for the scheduler.", MINUTE, stock=True
    )
    local_directory: str | None = _option(values.directory, "Where scratch goes on each node.", stock=True)
    log_directory: str | None = _option(
        values.directory, "Folder that gets a link to the run's logs.", stock=True
    )
    shared_temp_directory: str | None = _option(
        values.one_line, "Unused: certificates stay in the run's folder."
    )
    worker_command: str = _option(values.identifier, "Module that starts a worker.", STOCK_WORKER, stock=True)
    worker_extra_args: tuple[str, ...] = _option(
        values.each(values.shell_words), "Argument for the worker.", (), stock=True
    )
    scheduler_options: dict[str, Any] | None = _option(
        values.mapping, "Arguments for Dask's Scheduler.", stock=True
    )

    def margin(self, walltime: int) -> int:
        """How long before the end of a job of that length the clean stop begins."""
        return self.stop_margin or max(1, min(max(walltime // 20, 15), 5 * MINUTE, walltime // 4))

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"nodes": str(self.nodes)}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Request":
        given: dict[str, Any] = {
            key: tuple(item) if isinstance(item, list) else item for key, item in stored.items()
        }
        given["nodes"] = values.node_count(stored["nodes"])
        return cls(**{key: item for key, item in given.items() if key in OPTIONS})


OPTIONS = {option.name: option for option in fields(Request)}


def parse_option(name: str, value: Any, origin: str | None = None) -> Any:
    if name not in OPTIONS:
        hint = hint_for(name) or " 'oarnight submit --help' lists them."
        raise BadInput(f"{origin or name!r} is not an option.{hint}")
    try:
        return OPTIONS[name].metadata["parse"](value)
    except BadInput as error:
        raise BadInput(f"{origin or name}: {error}") from None
    except (ValueError, OverflowError, RecursionError):
        # Python will not even print a number of several thousand digits.
        raise BadInput(f"{origin or name}: its value is out of range. Give a smaller one.") from None


def hint_for(name: str) -> str:
    """What to add to the news that there is no such option."""
    for theirs, ours in _OTHER_TOOLS.items():
        if name.removeprefix("slurm_") in theirs.split():
            return f" Use {ours}."
    return text.suggestion(name.removeprefix("slurm_"), OPTIONS)
