"""Brings back the files that a run wrote at another site."""

import filecmp
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import signature
from dask_oarnight.runs import files, placing
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.sites import mirror, shipment


def fetch(folder: RunFolder) -> Iterator[tuple[str, bool]]:
    """Bring back what the run wrote. Yields lines, and whether each names a file. No file of the user's is replaced."""
    ledger, program = files.read_json(folder.fetch_ledger), mirror.program_of(folder)
    with tempfile.TemporaryFile() as archive:
        news = mirror.frontend_of(folder).ask(
            "fetch", receive=archive, run_id=folder.id, known=ledger["there"]
        )
        try:
            targets = {
                path: _destination(folder, program, kind, name) for path, (kind, name, _) in news.items()
            }
            for words in _set_apart(targets.values(), Path(program.directory), ledger, folder.id):
                yield words, False
            for path, member, content in shipment.members(archive):
                kind, _, there = news[path]
                target = _placed(targets[path], ledger["beside"])
                draft = f"{target}.oarnight-{os.getpid()}"
                shipment.write(draft, member, content)
                # Files of the run's own folder are the site's to change.
                final = target if kind == "run" else _free_name(target, draft, ledger["here"], folder.id)
                os.replace(draft, final)
                ledger["there"][path], ledger["here"][final] = there, signature(final)
                ledger["fetched"].append(final)
                kept = f" (your own {os.path.basename(target)} differs, and is kept)"
                yield (final if final == target else final + kept), True
        finally:
            files.publish_json(folder.fetch_ledger, ledger)


def _set_apart(targets: Iterable[str], home: Path, ledger: dict[str, Any], run_id: str) -> Iterator[str]:
    """Choose the folders that go beside one with files from before the run. What has come already moves too."""
    beside, fetched = ledger.setdefault("beside", {}), ledger.setdefault("fetched", [])

    @cache
    def holds_an_older_table(folder: Path) -> bool:
        older = (path for path in folder.rglob("*") if str(path) not in ledger["here"])
        return placing.holds_a_table(folder) and any(placing.is_piece(path.name) for path in older)

    for target in map(Path, targets):
        if not target.parent.is_relative_to(home) or target.parent == home:
            continue
        top = home / target.relative_to(home).parts[0]
        table = next(folder for folder in target.parents if "=" not in folder.name)
        is_taken = os.path.lexists(target) and str(target) not in ledger["here"]
        would_mix = is_taken or (placing.is_piece(target.name) and holds_an_older_table(table))
        if would_mix and str(top) not in beside:
            beside[str(top)] = str(placing.beside(top, run_id))
            for old in [path for path in fetched if Path(path).is_relative_to(top) and os.path.exists(path)]:
                os.makedirs(os.path.dirname(new := _placed(old, beside)), exist_ok=True)
                os.rename(old, new)
                ledger["here"][new] = ledger["here"].pop(old, None)
            yield f"{top} holds files from before, so this run's go to {beside[str(top)]}."


def _placed(target: str, beside: dict[str, str]) -> str:
    moved = (
        new + target.removeprefix(top) for top, new in beside.items() if Path(target).is_relative_to(top)
    )
    return next(moved, target)


def _destination(folder: RunFolder, program: Program, kind: str, name: str) -> str:
    """The site chooses names, but not places outside the project."""
    path = Path(os.path.normpath("/" + name.lstrip("/")))
    if kind == "project" and any(map(path.is_relative_to, (program.directory, *program.code_path))):
        return str(path)
    return f"{folder.fetched}{path}"


def _free_name(target: str, draft: str, ours: dict[str, list[int]], run_id: str) -> str:
    """The first name that holds nothing of the user's own."""
    stem, suffix = os.path.splitext(target)
    numbered = (f"{stem}.{run_id}.{number}{suffix}" for number in count(2))

    def is_free(name: str) -> bool:
        if not os.path.isfile(name):
            return not os.path.lexists(name)
        return signature(name) == ours.get(name) or filecmp.cmp(name, draft, shallow=False)

    return next(filter(is_free, chain([target, f"{stem}.{run_id}{suffix}"], numbered)))
