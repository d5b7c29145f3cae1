"""Runs the frozen script as ``__main__``, or calls the frozen function."""

import io
import os
import runpy
import signal
import sys
import threading
import time
import traceback
import types
from contextlib import suppress
from typing import NoReturn

from dask_oarnight import text
from dask_oarnight.errors import OARNightError
from dask_oarnight.freezing import import_hooks
from dask_oarnight.freezing.program import Program
from dask_oarnight.night.common import process, warning
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.night.inspection import stacks
from dask_oarnight.night.script import executable, function
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.script_error import ScriptError
from dask_oarnight.runs.worker_names import RANK
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import BlockingLink

_EXIT_GRACE = 3
_OUR_FRAMES = (__name__, function.__name__, import_hooks.__name__, "runpy")


def run_script(folder: RunFolder, attempt: int, ranks_to_gather: str | None = None) -> None:
    plan = Plan.read(folder, attempt)
    rank = int(os.environ[RANK].partition("/")[0]) if RANK in os.environ else None
    process.announce(folder, attempt, plan.control_scratch if rank is None else os.environ[process.SCRATCH])
    if folder.request.dask:
        # With these two, a bare Client() finds the scheduler, waits for it, and gets the certificate.
        os.environ["DASK_SCHEDULER_ADDRESS"] = plan.scheduler
        os.environ["DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"] = (
            "dask_oarnight.night.script.attach.security_for"
        )
    program = process.enter(folder, attempt, plan).program
    if not folder.request.dask or not program.is_python:
        _wait_for_nodes(folder, plan)
    if not program.is_python:
        executable.become(program, plan)
    if plan.saves_results:
        from dask_oarnight.night.script import saving

        saving.begin(folder, attempt, plan)
    if rank is None:
        stacks.allow(folder.script_stack(attempt))
    sys.argv = list(program.argv)
    refuse_reading()
    signal.signal(signal.SIGTERM, _leave)
    warning.heed(plan.supervisor, folder.certificate)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        if ranks_to_gather:
            function.gather(folder, attempt, plan.code_version, program.call, int(ranks_to_gather))
        elif program.function:
            function.call_function(folder, attempt, plan.code_version, program.call, rank)
        elif program.module:
            runpy.run_module(program.module, run_name="__main__", alter_sys=True)
        else:
            import_hooks.run_as_main(_file_as_typed(program), vars(main))
    except SystemExit as request:
        if request.code not in (None, 0):
            _leave_threads_behind(request.code if isinstance(request.code, int) else 1)
        raise
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in _OUR_FRAMES:
            frames = frames.tb_next
        lines = "".join(traceback.format_exception(type(error), error, frames))
        _report(folder, attempt, ScriptError(_summary(error), lines), rank)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        _leave_threads_behind(1)
        sys.exit(1)


def _summary(error: BaseException) -> str:
    summary = text.shortened(f"{type(error).__name__}: {error}".removesuffix(": "), 300)
    if isinstance(error, ModuleNotFoundError):
        return f"{summary}. The interpreter was {sys.executable}; python= names another."
    return summary


def _wait_for_nodes(folder: RunFolder, plan: Plan) -> None:
    """Until they are checked and staged, and the host file names the healthy ones."""
    link = BlockingLink(plan.supervisor, folder.certificate)
    link.send(messages.AskRoster())
    (_,) = link.receive_all(messages.Roster)


def _report(folder: RunFolder, attempt: int, error: ScriptError, rank: int | None) -> None:
    if rank is not None or not error.write(folder, attempt):
        from dask_oarnight.night.context import session

        with suppress(OARNightError):  # Its exit status still says that it failed.
            if own := session():
                own.tell(messages.ScriptFailed(error.summary, error.traceback, rank))


def _leave_threads_behind(status: int) -> None:
    """Python would wait for ever for a failed script's threads and processes, with the nodes idle."""

    def is_held_up() -> bool:
        threads = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
        children = (
            sys.modules["multiprocessing"].active_children() if "multiprocessing" in sys.modules else []
        )
        return any(not other.daemon for other in (*threads, *children))

    def watch() -> None:
        time.sleep(_EXIT_GRACE)
        while not is_held_up():  # Exit handlers may take the time that they need.
            time.sleep(_EXIT_GRACE)
        print("The script has failed, and its threads or processes are not waited for.", file=sys.stderr)
        os._exit(status)

    threading.Thread(target=watch, name="oarnight-exit", daemon=True).start()


def _file_as_typed(program: Program) -> str:
    """Python does not follow a link to a script in ``__file__``."""
    typed = os.path.join(program.directory, program.argv[0])
    return typed if os.path.realpath(typed) == program.script else program.script


def _leave(number: int, _: object) -> None:
    """So that the script's files are closed."""
    sys.exit(128 + number)


_WORDS = "Standard input is not kept for the night. Put the input in a file, and name that in the arguments."


class _Absent(io.FileIO):
    def readinto(self, *_: object) -> NoReturn:
        from dask_oarnight.night.context import session

        # The script may catch the error.
        if own := session():
            own.note(f"The script tried to read its input. {_WORDS}")
        raise OSError(_WORDS)

    read = readall = readinto


def refuse_reading() -> None:
    raw = _Absent(0, closefd=False)
    raw.name = "<stdin>"
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BufferedReader(raw), "utf-8")  # type: ignore[misc]
