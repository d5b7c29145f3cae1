"""What follows from the kind of program, and the checks by day of one that is not Python."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dask_oarnight import backends, text
from dask_oarnight.checks import launch_checks
from dask_oarnight.errors import BadInput, Complaints, Refused
from dask_oarnight.freezing import executables
from dask_oarnight.freezing.program import Program
from dask_oarnight.options.config import Resolved
from dask_oarnight.options.request import Request

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_DIRECTIVE = re.compile(r"^#(?:OAR|SBATCH|PBS)\s+-.*", re.MULTILINE)
_CLIENT = re.compile(r"^\s*from (dask\.)?distributed import .*\bClient\b", re.MULTILINE)
_FOR_DASK = ("autosave", "task_timeout", "processes", "n_workers", "retry_elsewhere")
_FOR_PARTS_OF_NODES = ("cores", "processes", "job_cpu", "resource_spec", "ranks_per_node", "n_workers")
_FOR_AGENTS = (
    "ranks_per_node",
    "stage_in",
    "stage_out",
    "health_check",
    "job_script_epilogue",
    "share_night",
)


def settle(resolved: Resolved, program: Program) -> Resolved:
    """What the user typed for this booking is refused if it cannot hold. What only their configuration says is dropped."""
    request, complaints = resolved.request, Complaints()
    dropped = []

    def rule_out(names: tuple[str, ...], why: str) -> None:
        nonlocal request
        for name in names:
            if not getattr(request, name):
                continue
            if resolved.keywords.get(name):
                complaints.add(BadInput(f"{why}, so {name} has no use. Leave it out."))
            dropped.append(name)
            request = replace(request, **{name: getattr(Request(), name)})

    is_on_frontend = _runs_on_frontend(request)
    if why := next(_reasons_for_no_dask(request, is_on_frontend), None):
        if request.dask and resolved.keywords.get("dask"):
            complaints.add(BadInput(f"{why}, so Dask cannot start. Leave dask out."))
        request = replace(request, dask=False)
    elif not program.is_python and "dask" not in resolved.given:
        request = replace(request, dask=False)
    if is_on_frontend:
        rule_out(_FOR_AGENTS, "Nothing of ours runs on the nodes of this type of job")
    if request.one_per_node:
        rule_out(_FOR_PARTS_OF_NODES, "one_per_node gives each task a whole node")
        request = _for_measuring(request, resolved)
    if not request.dask:
        rule_out(_FOR_DASK, "This run has no Dask")
    notes = [f"Not used from your configuration: {', '.join(dropped)}."] if dropped else []
    if not request.dask and program.is_python and _CLIENT.search(executables.script_text(program.script)):
        if is_on_frontend:
            complaints.add(
                BadInput(f"{why}, where the script's Dask client must not compute. Leave that job type out.")
            )
        notes.append(
            "The script imports Dask's Client, but this run has no Dask: a bare Client() stays on one node."
        )
    complaints.raise_any()
    return replace(resolved, request=request, notes=(*resolved.notes, *notes))


def _reasons_for_no_dask(request: Request, is_on_frontend: bool) -> Iterator[str]:
    if is_on_frontend:
        yield "This type of job runs its command on the frontend"
    if request.ranks_per_node:
        yield "With ranks_per_node the nodes run ranks"


def _runs_on_frontend(request: Request) -> bool:
    with suppress(BadInput, Refused):  # The back end's own check says what is wrong.
        return backends.load(backends.detect(request.backend, required=False), Path()).runs_on_frontend(
            request
        )
    return False


def _for_measuring(request: Request, resolved: Resolved) -> Request:
    """Nothing runs twice, or is reused, unless this booking asks for it."""
    return replace(
        request,
        workers_per_gpu=1,
        retry_elsewhere=request.retry_elsewhere if resolved.keywords.get("retry_elsewhere") else 0,
        autosave=request.autosave and bool(resolved.keywords.get("autosave")),
    )


def check(program: Program) -> list[str]:
    """Returns what the user should know."""
    path = program.script
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise BadInput(f"Cannot read the program {path}. Check its path.")
    if executables.is_compiled(path):
        if not os.access(path, os.X_OK):
            raise BadInput(f"{path} may not be executed. Run: chmod +x {text.shell_line([path])}")
        return []
    source = executables.script_text(path)
    if source.startswith("\ufeff") or source.partition("\n")[0].endswith("\r") or "\0" in source[:4]:
        raise BadInput(
            f"{path} was saved for Windows, with line ends or a mark that a shell cannot read. "
            f"Run: dos2unix {text.shell_line([path])}"
        )
    first, *rest = executables.interpreter(path)
    if not os.access(first, os.X_OK):
        raise BadInput(f"{path}: its first line names {first}, which does not exist. Mend that line.")
    words = [word for word in (first, *" ".join(rest).split()) if word[0] != "-" and "=" not in word]
    name = words[1] if os.path.basename(first) == "env" and len(words) > 1 else first
    notes = []
    if not shutil.which(name):
        notes.append(
            f"{name} is not on PATH here. Unless the prologue puts it there, the program will not start."
        )
    elif os.path.basename(name) in _SHELLS:
        notes += launch_checks.check_shell_script(name, path)
    if directives := _DIRECTIVE.findall(source):
        notes.append(
            f"The script's own lines for the batch system are not read: {text.some_of(directives, 3)}. "
            "Give them to 'oarnight submit' as options, or as --job-extra-directives."
        )
    return notes
