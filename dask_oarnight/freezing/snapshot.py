"""The frozen copy of the user's code. Each file lies in its tree under its absolute path."""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from dask_oarnight import text
from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing import commits, frozen_data
from dask_oarnight.freezing.program import Program, installed_packages
from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs.paths import MANIFEST, CallPaths, RunPaths


def signature(path: str) -> list[int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return [stat.st_size, int(stat.st_mtime * 1000)]


def freeze(
    program: Program, target: Path, state_directory: Path, copy: bool, named: Sequence[str] = ()
) -> list[str]:
    """Record the program in ``target``, with its code if ``copy``, and the ``named`` files and folders.

    Returns what the user should know.
    """
    manifest: dict[str, Any] = {
        "program": program.to_json(),
        "import_roots": program.import_roots(),
        "packages": installed_packages(program.package_path),
        "git": commits.of_program(program, state_directory),
        "directories": [],
        "files": {},
    }
    target.mkdir(parents=True)
    if program.function:
        call = CallPaths.of_version(target).directory
        call.mkdir()
        for source in program.call.code:
            _copy(str(source), str(call / source.name))
    notes, tree = [], str(target / "tree")
    if copy:
        selection = program.select(manifest["import_roots"], leave_out=state_directory)
        manifest["directories"] = selection.directories
        for directory in {*selection.directories, *map(os.path.dirname, selection.files)}:
            os.makedirs(tree + directory, exist_ok=True)
        for path in selection.files:
            _copy(path, tree + path)
            manifest["files"][path] = signature(tree + path)
        if selection.unsearched:
            notes.append(
                f"Too large to search for code, so read as it is at night: {text.some_of(selection.unsearched, 3)}."
            )
    data = frozen_data.find(named, state_directory)
    for directory in {*data.folders, *map(os.path.dirname, data.files)}:
        os.makedirs(tree + directory, exist_ok=True)
    for path in data.files:
        if path not in manifest["files"]:
            _copy(path, tree + path)
        data.files[path] = signature(tree + path)
    files.publish_json(target / MANIFEST, manifest | {"data": asdict(data)})
    return notes


def amend(code: Path, **entries: object) -> None:
    """Replace entries of a manifest. It keeps its date, which is that of the freezing."""
    path = code / MANIFEST
    stat = path.stat()
    files.publish_json(path, json.loads(path.read_bytes()) | entries)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def _copy(source: str, target: str) -> None:
    stat = os.stat(source)
    shutil.copyfile(source, target)
    os.chmod(target, stat.st_mode & 0o700 | 0o600)
    os.utime(target, ns=(stat.st_atime_ns, stat.st_mtime_ns))


class Snapshot:
    """One frozen version of a run's code."""

    def __init__(self, directory: Path) -> None:
        manifest = files.read_json(directory / MANIFEST)
        if not manifest:
            raise DamagedRun(f"Cannot read {directory}/manifest.json. Submit the script again.")
        self._directory, self.tree = directory, str(directory / "tree")
        self.run = RunPaths(directory.parent.parent)
        self.program = Program.from_json(manifest["program"])
        if self.program.function:
            self.program = replace(self.program, script=str(CallPaths.of_version(directory).outline))
        self.import_roots: list[str] = manifest["import_roots"]
        self.packages: dict[str, str] = manifest["packages"]
        self.git: str | None = manifest["git"]
        self._directories = set(manifest["directories"])
        self._files: dict[str, list[int]] = manifest["files"]
        self.data = typed_json.load(frozen_data.FrozenData, manifest.get("data", {}))

    @property
    def is_live(self) -> bool:
        """Whether the code was left where it is, by ``snapshot=False``."""
        if self.program.function or not self.program.is_python:
            return not self._directories
        return self.program.script not in self._files

    @property
    def copies(self) -> dict[str, list[int] | None]:
        """The size and date of each file that was copied, by its live path."""
        return {**self._files, **self.data.files}

    def other_version(self, version: int) -> "Snapshot":
        return Snapshot(self._directory.with_name(str(version)))

    def frozen(self, path: str) -> str:
        """The frozen twin of a file or folder, or the path itself if it has none."""
        return self.tree + path if path in self._directories or path in self._files else path

    def live_code(self) -> list[str]:
        """The files that would be frozen today."""
        return self.program.select(self.import_roots, leave_out=self.run.state_directory).files

    def written_files(self) -> Iterator[str]:
        """Files in the tree that we did not put there. Earlier releases ran the script in it, among links."""
        copies = self.copies
        pending = [self.tree] if copies else []
        while pending:
            with suppress(OSError), os.scandir(pending.pop()) as entries:  # The script may remove a folder.
                for entry in entries:
                    live = entry.path.removeprefix(self.tree)
                    if entry.is_symlink():
                        if os.readlink(entry.path) != live:
                            yield entry.path
                    elif entry.is_dir():
                        pending += [entry.path] if entry.name != "__pycache__" else []
                    elif copies.get(live) != signature(entry.path):
                        yield entry.path

    def changed_packages(self) -> dict[str, str]:
        """The packages that were upgraded or removed since the booking, with their version now."""
        now = installed_packages(self.program.package_path)
        return {name: now.get(name, "removed") for name, old in self.packages.items() if now.get(name) != old}
