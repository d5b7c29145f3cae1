"""What ``OARNightCluster`` does outside a run: it takes the keywords, and books."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, cast

from dask_oarnight.booking import chains
from dask_oarnight.booking.submission import LocalSubmission, refuse_inside_a_run
from dask_oarnight.checks import script_options
from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.functions.call import frozen_call
from dask_oarnight.freezing.program import Program
from dask_oarnight.options import config
from dask_oarnight.run import Run, show_receipt
from dask_oarnight.sites import dispatch

Work = str | os.PathLike[str] | Callable[..., Any]


def run_ids(after: object) -> list[object]:
    """``after`` takes runs, as well as their ids and names."""
    runs = after if isinstance(after, list | tuple) else [after]
    return [run.id if isinstance(run, Run) else run for run in runs]


def noting_refusal(work: object, options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """``options`` are as the user gave them."""
    stem = Path(work).stem if isinstance(work, str | os.PathLike) else getattr(work, "__name__", "")
    state = config.state_directory(str(options.get("state_directory") or ""))
    return chains.noting_refusal(state, str(options.get("name") or stem), bool(options.get("dry_run")))


def book(
    work: Work | None,
    args: Iterable[object],
    kwargs: object,
    options: dict[str, Any],
    resolve: Callable[[dict[str, Any]], config.Resolved],
) -> Run:
    # A mistake in the options is told before one in the work.
    resolved = resolve(options)
    if callable(work):
        refuse_inside_a_run()
        with frozen_call(work, args, kwargs) as program:
            return _book_or_preview(program, resolved)
    if not isinstance(work, str | os.PathLike):
        raise BadInput(
            f"book() takes a function or the path of a script, not a {type(work).__name__}. "
            "Write book(train, [data]), and not book(train(data))."
        )
    if not isinstance(args, Iterable):
        raise BadInput(f"args must be a list of the script's arguments, not a {type(args).__name__}.")
    if kwargs is not None:
        raise BadInput("kwargs is for a function. Give a script its flags in args, like ['--rate', 0.1].")
    program = Program.of_script(work, args)
    options, notes = script_options.beneath(options, program)
    return _book_or_preview(program, resolve(options) if notes else resolved, notes)


def _book_or_preview(program: Program, resolved: config.Resolved, notes: Iterable[str] = ()) -> Run:
    submission = dispatch.apply(resolved, program)
    submission.notes += notes
    return cast(Run, submission.preview()) if resolved.request.dry_run else carry_out(submission)[0]


def carry_out(submission: LocalSubmission | dispatch.RemoteSubmission) -> tuple[Run, int]:
    """Book, print the receipt, and wait if asked to. Returns the run and the status to exit with."""
    state = submission.book()
    show_receipt(state, submission.receipt(state))
    if not submission.request.wait:
        return Run(state.folder), 0
    from dask_oarnight.follow import follow_to_end

    return Run(state.folder), follow_to_end(state.folder)
