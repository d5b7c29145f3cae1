"""Whatever can be found by day, before anything is booked."""

import ast
import fcntl
import logging
import os
import re
import shlex
import termios
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dask_oarnight import backends, text
from dask_oarnight.checks import launch_checks, programs
from dask_oarnight.checks.source_facts import called_name, input_line, shadows_input
from dask_oarnight.errors import BadInput, Complaints
from dask_oarnight.freezing import executables, frozen_data
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.selection import CONFIG, settings_at_hand
from dask_oarnight.options import config, variables
from dask_oarnight.options.config import Resolved
from dask_oarnight.options.request import STOCK_WORKER, Request

_OUR_WORKER_OPTIONS = {"--nworkers": "processes", "--nprocs": "processes", "--name": "name"}
_OUR_SCHEDULER_OPTIONS = ("security", "protocol", "loop", "scheduler_file")
_WORD = re.compile(r"""[^\s\0='"\\\[\]<>|&;,()]+""")
_MOST_SEARCHED = 10**6


def resolve(keywords: Mapping[str, object], config_name: str | None = None) -> Resolved:
    """As ``config.resolve``. If a keyword makes no sense, the message also says what is wrong with the others."""
    try:
        return config.resolve(keywords, config_name)
    except BadInput as error:
        complaints = Complaints()
        complaints.add(error)
        with complaints.gathering():
            request = config.resolve(config.sound_keywords(keywords), config_name).request
            check_request(request, complaints)
        complaints.raise_any()
        raise


def parse_script(path: str) -> ast.Module:
    """Empty for a program that is not Python."""
    if not executables.is_python(path):
        return ast.Module([], [])
    try:
        source = Path(path).read_bytes()
    except OSError as error:
        raise BadInput(f"Cannot read the script {path}: {error.strerror}. Check its path.") from None
    if path.endswith(".ipynb"):
        raise BadInput(f"{path} is a notebook. Export it first: jupyter nbconvert --to script.")
    try:
        tree = ast.parse(source, path)
        compile(tree, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise syntax_refusal(path, error) from None
    return tree


def syntax_refusal(path: str, error: SyntaxError | ValueError) -> BadInput:
    where = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
    return BadInput(f"{path}{where}: {type(error).__name__}: {error.args[0]}. Mend it and submit again.")


def check_script(program: Program, is_running: bool) -> list[str]:
    if not program.is_python:
        return programs.check(program)
    tree = parse_script(program.script)
    if line := not shadows_input(tree) and input_line(tree.body):
        raise BadInput(
            f"{program.script}, line {line}, reads standard input, which is not kept for the night. "
            "Put the input in a file, and name that in the arguments."
        )
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    notes = list(program.function.notes) if program.function and not is_running else []
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and _is_absent_from_scheduler(node):
            notes.append(
                f"{_line(program, node)}: the scheduler runs in another process, so cluster.scheduler has no "
                f"{node.attr} at night. Use client.run_on_scheduler."
            )
    for call in calls:
        local_keywords = {keyword.arg for keyword in call.keywords} & {
            "n_workers",
            "threads_per_worker",
            "processes",
        }
        if called_name(call) == "LocalCluster" or (called_name(call) == "Client" and local_keywords):
            notes.append(
                f"{_line(program, call)} asks for a local cluster. Only a bare Client() finds the booked nodes."
            )
    return notes


def _line(program: Program, node: ast.expr) -> str:
    """The lines of a function's outline are not the user's."""
    return f"{program.stem}()" if program.function else f"Line {node.lineno}"


def _is_absent_from_scheduler(node: ast.Attribute) -> bool:
    owner = node.value
    is_scheduler = isinstance(owner, ast.Attribute) and ast.unparse(owner).endswith("cluster.scheduler")
    return is_scheduler and node.attr not in ("address", "status", "workers", "identity", "total_nthreads")


def check_size(scaling: str | None, resolved: Resolved) -> None:
    """``scaling`` is the place where the code scales the cluster."""
    if scaling and "nodes" not in resolved.given and not resolved.request.n_workers:
        raise BadInput(
            f"{scaling}, scales the cluster, but that line only runs at night, "
            "within the nodes booked now. Give their number: nodes=..."
        )


def check_input() -> list[str]:
    """Without reading it: it may be the list of a loop that books."""
    with suppress(OSError):  # It is closed, or a device.
        if not os.isatty(0) and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4))):
            return [
                "Standard input is not kept. At night the script cannot read it, and its programs find it empty."
            ]
    return []


def check_request(request: Request, earlier: Complaints | None = None) -> Request:
    """Refuse options that contradict each other or this machine, all in one message. Paths come back absolute."""
    complaints = Complaints() if earlier is None else earlier
    for words in _contradictions(request):
        complaints.add(BadInput(words))
    for check in (_check_dask_arguments, launch_checks.check_shell, _check_notifications):
        with complaints.gathering():
            check(request)
    paths: dict[str, Any] = {}
    for option in ("inputs", "stage_in", "freeze"):
        with complaints.gathering():
            paths[option] = _existing(option, getattr(request, option))
    # Otherwise the back end has its say later.
    if complaints and not request.site and not request.job:
        backend = backends.load(backends.detect(request.backend, required=False), Path())
        with complaints.gathering():
            backend.check(request)
    complaints.raise_any()
    frozen_data.find(paths["freeze"], Path(request.state_directory or ""))
    return replace(request, **paths)


def _contradictions(request: Request) -> Iterator[str]:
    if request.cluster and request.nodes.by_cluster:
        yield "nodes already names its clusters. Leave cluster out."
    if request.processes and request.gpus and request.processes != request.gpus * request.workers_per_gpu:
        yield "With gpus there is one worker per GPU, or as many as workers_per_gpu says. Leave processes out."
    if request.workers_per_gpu > 1 and request.gpus is None:
        yield "workers_per_gpu shares GPUs, but none is booked. Set gpus, or leave it out."
    if request.processes and request.cores and request.processes > request.cores:
        yield f"{request.processes} processes cannot share {request.cores} cores. Lower processes."
    if request.protocol and request.security and not request.encryption:
        yield "encryption=False chooses the protocol. Leave protocol out."
    elif request.protocol and request.protocol.startswith("tls") != bool(request.security):
        yield f"protocol={request.protocol!r} needs security={not request.security}. Set it, or drop protocol."
    if "\n" in (request.state_directory or ""):
        yield "The path of the state directory holds a line break. Set state_directory."
    for ours in _OUR_SCHEDULER_OPTIONS:
        if ours in (request.scheduler_options or {}):
            yield f"scheduler_options: the run sets {ours!r} itself. Leave it out."
    staged = [os.path.basename(os.path.abspath(os.path.expanduser(path))) for path in request.stage_in]
    if len(set(staged)) < len(staged):
        yield "stage_in: two paths have the same name, and would collide in scratch. Stage their parent."


def check_arguments(program: Program, request: Request, commands: str = "") -> list[str]:
    """Point out the config files that the arguments, or a sweep's commands, name and that are read live."""
    words = [part for word in program.argv[1:] for part in (word, word.partition("=")[2])]
    words += _WORD.findall(" ".join([*program.argv[1:], commands[:_MOST_SEARCHED]]))
    at_hand = settings_at_hand(program.directory, program.argv[1:]) if request.snapshot else []
    frozen = [os.path.realpath(path) for path in (*request.freeze, *at_hand)]
    live: dict[str, str] = {}
    for word in dict.fromkeys(word for word in words if word.lower().endswith(CONFIG)):
        path = os.path.realpath(os.path.join(program.directory, os.path.expanduser(word)))
        if os.path.isfile(path) and not any(map(Path(path).is_relative_to, frozen)):
            live.setdefault(path, word)
    if not live:
        return []
    names = list(live.values())
    flags = text.shell_line(word for name in names[:3] for word in ("--freeze", name))
    return [
        f"Not frozen, so read as it is at night: {text.some_of(names, 3)}. To keep today's version: {flags}"
    ]


def check_hold(request: Request, campaign: str | None) -> list[str]:
    if request.hold_on_failure and campaign == "sacred":
        return [
            "hold_on_failure does not apply to a Sacred queue. 'oarnight resume --failed' retries its entries."
        ]
    if request.hold_on_failure and not request.notify and not request.wait:
        return ["Without notify, only 'oarnight status' tells you that the nodes are held for a fix."]
    return []


def check_margin(request: Request, walltime: int) -> None:
    if request.margin(walltime) >= walltime:
        raise BadInput(
            f"A clean stop of {text.duration(request.margin(walltime))} leaves no time in a job of "
            f"{text.duration(walltime)}. Shorten stop_margin, or lengthen walltime."
        )


def _existing(option: str, paths: tuple[str, ...]) -> tuple[str, ...]:
    absolute = tuple(os.path.abspath(os.path.expanduser(path)) for path in paths)
    for path in absolute:
        if not os.path.exists(path):
            raise BadInput(f"{option}: {path} does not exist. Check its path.")
    return absolute


def _check_ports(options: Mapping[str, object]) -> None:
    for name in ("port", "host", "dashboard_address"):
        value = str(options.get(name) or "").rpartition("://")[2]
        port = value.rpartition(":")[2] if name != "host" or ":" in value else ""
        if (port.isdigit() and float(port) > 65535) or (name == "port" and port and not port.isdigit()):
            raise BadInput(f"scheduler_options: {name} needs a port from 0 to 65535.")


def _check_dask_arguments(request: Request) -> None:
    if request.scheduler_options:
        _check_ports(request.scheduler_options)
        import inspect

        from distributed import Scheduler

        known = inspect.signature(Scheduler).parameters
        for name in request.scheduler_options.keys() - known.keys():
            raise BadInput(
                f"scheduler_options: Dask's Scheduler has no {name!r}.{text.suggestion(name, known)}"
            )
    line = " ".join(request.worker_extra_args)
    if variables.runs_a_command(line):
        raise BadInput("worker_extra_args: no shell runs $(...). Export its value in job_script_prologue.")
    words = shlex.split(line)
    flags = [word.partition("=")[0] for word in words if word.startswith("--")]
    for flag in _OUR_WORKER_OPTIONS.keys() & flags:
        raise BadInput(f"worker_extra_args: the run sets {flag} itself. Use {_OUR_WORKER_OPTIONS[flag]}.")
    # A preloaded module may take options of its own.
    if flags and request.worker_command == STOCK_WORKER and "--preload" not in flags:
        from distributed.cli.dask_worker import main

        options = {name for option in main.params for name in (*option.opts, *option.secondary_opts)}
        for flag in set(flags) - options:
            raise BadInput(f"worker_extra_args: 'dask worker' has no {flag}.{text.suggestion(flag, options)}")


def apprise_for(url: str) -> Any:
    """An Apprise object for the URL; it is false if the URL is not understood."""
    import apprise

    # Its messages quote the URL, tokens included.
    logging.getLogger("apprise").disabled = True
    return apprise.Apprise(url)


def _check_notifications(request: Request) -> None:
    for position, target in enumerate(request.notify, 1):
        if target.startswith(("mail:", "exec:")):
            continue
        if not find_spec("apprise"):
            raise BadInput("notify: a URL needs Apprise. Install this package with its [notify] extra.")
        if not apprise_for(target):
            raise BadInput(
                f"notify: Apprise does not understand entry {position} ({target.partition(':')[0]}://...)."
            )
