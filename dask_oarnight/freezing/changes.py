"""What has changed since a run was booked, in words for the day and for the morning."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress

from dask_oarnight import text
from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing import authors, booked_table, commits
from dask_oarnight.freezing.snapshot import Snapshot, signature
from dask_oarnight.freezing.view import View
from dask_oarnight.freezing.write_log import MISSING_AT_START
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History

_MOST_NAMED = 20


def _listed(folder: RunFolder, names: Iterable[str]) -> str:
    here = os.path.join(folder.record.directory, "")
    return text.some_of(sorted(name.removeprefix(here) for name in names), _MOST_NAMED)


def packages(snapshot: Snapshot) -> list[str]:
    changed = [
        f"{name} {snapshot.packages[name]} -> {now}" for name, now in snapshot.changed_packages().items()
    ]
    return [f"Packages changed since the booking: {text.some_of(changed, 8)}."] if changed else []


def while_waiting(folder: RunFolder, history: History, update: str) -> list[str]:
    """``update`` is the command that takes today's files."""
    with suppress(DamagedRun, OSError, ValueError):  # The run says so itself when it starts.
        if folder.record.remote:
            sent = files.read_json(folder.sent_list)
            edited, notes = [name for name, known in sent.items() if signature(name) != known], []
        else:
            version = history.code_version(history.current.number)
            snapshot, seen = Snapshot(folder.code(version)), View(str(folder), version)
            if not os.path.isdir(snapshot.program.directory):
                return [
                    f"Its working directory, {snapshot.program.directory}, is gone. Put it back, or book again."
                ]
            edited = list(filter(seen.is_changed_by_a_person, seen.files))
            notes = [f"{words} To check the code against them: {update}" for words in packages(snapshot)]
        if edited:
            notes.append(
                f"Changed since the booking: {_listed(folder, edited)}. "
                f"The run keeps the booked version. To take today's: {update}"
            )
        return notes
    return []


def writers(folder: RunFolder, history: History) -> set[str]:
    """The runs whose logs tell this one which files to read as they are now."""
    seen = View(str(folder), history.code_version(history.current.number))
    return {author.run for author in map(seen.author, seen.files) if author}


def prepare(folder: RunFolder, history: History, version: int, attempt: int) -> list[str]:
    """Before the attempt's script starts. Returns what the user should know."""
    folder.writes(attempt).mkdir(mode=0o700, exist_ok=True)
    last = history.last_start(attempt - 1)
    notes = _moved_repository(folder, Snapshot(folder.code(version)))
    if last and not folder.writes(last.attempt).exists():
        notes += _bring_out(folder, Snapshot(folder.code(history.code_run_by(last.attempt))))
    seen = View(str(folder), version, attempt)
    for name in seen.files:
        if not name.endswith(".py") and not os.path.lexists(name):
            seen.log.mark(name, "-", MISSING_AT_START)
    return notes


def _moved_repository(folder: RunFolder, snapshot: Snapshot) -> list[str]:
    head = commits.moved_to(snapshot.program, folder.state_directory, snapshot.git)
    if not head or not snapshot.git:
        return []
    if snapshot.is_live:
        meaning = "The code is not frozen, so the run's commit is not the one that ran."
    else:
        meaning = "The booked code runs, and current_run().commit names it. git, asked by the script, names the other."
    moved = f"from commit {commits.short(snapshot.git)} to {commits.short(head)}"
    return [f"The repository has moved since the booking, {moved}. {meaning}"]


def at_night(folder: RunFolder, version: int, attempt: int) -> Iterator[str]:
    seen = View(str(folder), version, attempt)
    may_read_code = any(program.is_python for program in authors.programs(seen.log.directory))
    names = [name for name in seen.files if may_read_code or not name.endswith(".py")]
    if edited := [
        name for name in names if seen.is_changed_by_a_person(name) and not booked_table.covers(seen, name)
    ]:
        yield (
            f"Changed since the booking: {_listed(folder, edited)}. Python reads the booked version. "
            "Compiled code and other programs may have read the new one."
        )
    guessed = [name for name in names if (author := seen.author(name)) and author.evidence != "mark"]
    for name in guessed:
        if not os.path.lexists(name):
            seen.log.mark(name, "removed")  # Later, nothing else could tell that it was not a person.
    if guessed:
        yield (
            f"Read as it is now, since a run's program or compiled code seems to have written it: "
            f"{_listed(folder, guessed)}. If that was you, freeze keeps the booked version."
        )


def _bring_out(folder: RunFolder, snapshot: Snapshot) -> list[str]:
    """Under earlier releases, what a script wrote beside ``__file__`` landed in the copy."""
    left = []
    for path in snapshot.written_files():
        live = path.removeprefix(snapshot.tree)
        if signature(live) in (None, snapshot.copies.get(live)):
            os.makedirs(os.path.dirname(live), exist_ok=True)
            shutil.copy2(path, live, follow_symlinks=False)
        else:
            left.append(path)
    words = f"The last attempt's files stay in the old copy where the project has others: {_listed(folder, left)}."
    return [words] if left else []


def former_tree(folder: RunFolder, history: History, results: str) -> str:
    """Where ``__file__`` led, if an earlier release began that folder of results with code that uses it."""
    for attempt in history.attempts:
        is_own = attempt.started and attempt.started.results.get("folder") == results
        if is_own and not folder.writes(attempt.number).exists():
            snapshot = Snapshot(folder.code(history.code_run_by(attempt.number)))
            sources = (snapshot.tree + path for path in snapshot.copies if path.endswith(".py"))
            return snapshot.tree if any(b"__file__" in files.read_bytes(path) for path in sources) else ""
    return ""
