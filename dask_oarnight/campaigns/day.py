"""A campaign by day: its share of a node, its driver script, and what can be checked before booking."""

import os
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from dask_oarnight.errors import BadInput
from dask_oarnight.freezing import executables
from dask_oarnight.freezing.program import Program
from dask_oarnight.options.config import Resolved
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files
from dask_oarnight.runs.paths import StatePaths

_DRIVER = "from dask_oarnight.campaigns import work\n\nwork({kind!r})\n"


def pack(resolved: Resolved, cores: int, gpus: int | None) -> tuple[Resolved, tuple[int, int]]:
    """The request, with GPUs if only the command's share was given; and that share."""
    request = resolved.request
    if request.ranks_per_node or not request.dask:
        raise BadInput(
            "Dask hands out a campaign's commands, so it takes neither ranks_per_node nor --no-dask. "
            "Leave them out, or book each command with 'oarnight submit'."
        )
    if request.one_per_node and (cores > 1 or gpus):
        raise BadInput("With one_per_node a command has its whole node. Leave out its own cores and GPUs.")
    if gpus and request.gpus is None:
        request = replace(request, gpus=gpus)
    if gpus and gpus > (request.gpus or 0):
        raise BadInput(f"A command's {gpus} GPUs do not fit in a node's {request.gpus}. Raise --gpus.")
    if request.cores and cores > request.cores and not request.gpus:
        raise BadInput(f"A command's {cores} cores do not fit in a node's {request.cores}. Raise --cores.")
    return replace(resolved, request=request), (cores, gpus or (1 if request.gpus else 0))


def freeze_programs(resolved: Resolved, lines: Iterable[str]) -> tuple[Resolved, list[str]]:
    """The request, with the project's programs that the commands name in ``freeze``; and the folders of their Python."""
    request = resolved.request
    named = executables.named_files(lines, os.getcwd()) if request.snapshot else []
    code = list(
        dict.fromkeys(os.path.dirname(os.path.realpath(path)) for path in named if path.endswith(".py"))
    )
    programs = filter(executables.is_program, named)
    frozen = tuple(dict.fromkeys([*request.freeze, *programs]))
    return replace(resolved, request=replace(request, snapshot=bool(code), freeze=frozen)), code


def check_syntax(request: Request, line: str) -> None:
    shell = request.shebang[2:].split()
    try:
        result = subprocess.run([*shell, "-n"], input=os.fsencode(line), capture_output=True)
    except OSError as error:
        raise BadInput(f"shebang: {shell[0]} cannot run: {error.strerror}. Name another shell.") from None
    if result.returncode:
        complaint = " ".join(result.stderr.decode(errors="replace").splitlines()[:1])
        raise BadInput(f"The command is not valid shell ({complaint}): {line[:200]}")


@contextmanager
def driver(
    request: Request, kind: str, arguments: Sequence[str], code: Sequence[str] = ()
) -> Iterator[Program]:
    """``arguments`` are only for people to read, so they hold no secret. ``code`` names folders to freeze."""
    with TemporaryDirectory() as nowhere:
        state = Path(nowhere if request.dry_run else str(request.state_directory))
        # In a folder of its own, so that nothing else is frozen with it.
        script = StatePaths(state).drivers / kind / f"{kind}.py"
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        script.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not script.exists():
            files.publish(script, _DRIVER.format(kind=kind))
        program = Program.of_script(script)
        code_path = list(dict.fromkeys([*program.code_path, *code]))
        yield replace(program, argv=[kind, *arguments], code_path=code_path)
