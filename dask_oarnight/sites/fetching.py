"""Brings back the files that a run wrote at another site."""

import filecmp
import os
import tempfile
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path

from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import signature
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.sites import mirror, shipment


def fetch(folder: RunFolder) -> Iterator[str]:
    """Bring back what the run wrote, and say where each file went. A file changed here is never replaced."""
    ledger, program = files.read_json(folder.fetch_ledger), mirror.program_of(folder)
    with tempfile.TemporaryFile() as archive:
        news = mirror.frontend_of(folder).ask(
            "fetch", receive=archive, run_id=folder.id, known=ledger["there"]
        )
        try:
            for path, member, content in shipment.members(archive):
                kind, name, there = news[path]
                target = _destination(folder, program, kind, name)
                draft = f"{target}.oarnight-{os.getpid()}"
                shipment.write(draft, member, content)
                # Files of the run's own folder are the site's to change.
                final = target if kind == "run" else _free_name(target, draft, ledger["here"], folder.id)
                os.replace(draft, final)
                ledger["there"][path], ledger["here"][final] = there, signature(final)
                kept = f" (your own {os.path.basename(target)} differs, and is kept)"
                yield final if final == target else final + kept
        finally:
            files.publish_json(folder.fetch_ledger, ledger)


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
