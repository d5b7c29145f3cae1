"""What a function returned or raised: kept by the night, and read in the morning."""

import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from dask_oarnight.errors import NoResult
from dask_oarnight.freezing.functions import culprit
from dask_oarnight.freezing.functions.pickling import OutcomePickler
from dask_oarnight.runs import cells, files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.paths import cells_beside
from dask_oarnight.runs.states import Status


class NightTraceback(Exception):
    """The cause of an error that is raised again in the morning. Python prints it above that error."""


def keep_value(path: Path, value: object) -> None:
    try:
        _write(path, value)
    except OSError as error:
        raise NoResult(f"The function returned, but its value cannot be written: {error}.") from None
    except Exception as error:
        problem = culprit.explain({"its value": value}, error)
        raise NoResult(f"The function returned, but {problem} Return plain data.") from None
    with suppress(OSError):  # The value itself is safe.
        files.publish_json(cells_beside(path), cells.of_result(value))


def keep_error(path: Path, error: Exception) -> None:
    with suppress(Exception):  # The journal still has its text.
        _write(path, error)


def _write(path: Path, content: object) -> None:
    with files.publishing(path) as file:
        OutcomePickler(file).dump(content)


def read(folder: RunFolder, history: History, import_roots: Sequence[str]) -> Any:
    """The value of a run that has ended; or it raises. The user's modules are looked for in ``import_roots`` too."""
    path = folder.outcome_file(history)
    if path:
        files.see_new_files(path.parent)
    if not path or not path.exists():
        _raise_for_lack(folder, history)
    try:
        with _also_importing_from(import_roots), path.open("rb") as file:
            content = pickle.load(file)
    except Exception as error:
        if history.status is Status.FAILED:
            _raise_for_lack(folder, history)
        raise NoResult(
            f"The value of run {folder.id} does not load here: {type(error).__name__}: {error}\n"
            f"It is kept in {path}. Ask for it where the night's packages are installed."
        ) from error
    if history.status is Status.FAILED:
        raise content from _traceback(folder, history)
    return content


def arguments(folder: RunFolder, import_roots: Sequence[str]) -> tuple[Sequence[Any], dict[str, Any]]:
    """Those that the function was booked with."""
    try:
        with _also_importing_from(import_roots), folder.arguments_file.open("rb") as file:
            args, kwargs = pickle.load(file)
    except Exception as error:
        raise NoResult(
            f"The arguments of run {folder.id} do not load here: {type(error).__name__}: {error}\n"
            "Define or install what they need, or see the small ones in Run.table()."
        ) from error
    return args, kwargs


def _traceback(folder: RunFolder, history: History) -> NightTraceback | None:
    outcome = history.decisive.outcome
    if not outcome or not outcome.traceback:
        return None
    return NightTraceback(
        f"in run {folder.id}, attempt {history.decisive.number}\n{outcome.traceback.rstrip()}"
    )


def _raise_for_lack(folder: RunFolder, history: History) -> NoReturn:
    if history.status is Status.COMPLETED:
        why = "The function ended its process instead of returning, or the value's file was removed."
    else:
        why = f"{(history.reason or 'It gave no reason').rstrip('.')}. Run.resume() books another attempt."
    error = NoResult(f"Run {folder.id} is {history.status}, and has no value. {why}")
    raise error from _traceback(folder, history)


@contextmanager
def _also_importing_from(roots: Sequence[str]) -> Iterator[None]:
    added = [root for root in dict.fromkeys(roots) if root not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        sys.path[:] = [entry for entry in sys.path if entry not in added]
