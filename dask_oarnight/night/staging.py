"""Copies data to a node's scratch, and brings files home from it."""

import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path


def _files_under(path: Path) -> Iterator[Path]:
    return (found for found in (path.rglob("*") if path.is_dir() else [path]) if found.is_file())


class Staging:
    def __init__(self, scratch: Path, node: str) -> None:
        self._scratch, self._node = scratch, node
        self._brought: dict[Path, int] = {}

    def bring_in(self, paths: Iterable[str]) -> None:
        for source in map(Path, paths):
            target = self._scratch / source.name
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copy2(source, target)
            self._brought |= {path: path.stat().st_mtime_ns for path in _files_under(target)}

    def bring_home(self, patterns: Iterable[str], home: Path) -> list[str]:
        """Copy what matches, except inputs that are as they came. Returns what the user should know."""
        matches = {
            path
            for pattern in patterns
            for found in self._scratch.glob(pattern)
            for path in _files_under(found)
        }
        notes = []
        for source in sorted(matches):
            target = home / source.relative_to(self._scratch)
            try:
                if self._brought.get(source) != source.stat().st_mtime_ns and self._deliver(source, target):
                    notes.append(
                        "stage_out overwrites nothing: where a name was taken, the node's name was added to it."
                    )
            except OSError as error:
                notes.append(f"stage_out could not write in {target.parent}: {error.strerror}.")
        return list(dict.fromkeys(notes))

    def _deliver(self, source: Path, target: Path) -> bool:
        """Publish a whole copy under the first name that is free, and say whether that was another one."""
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".oarnight-{os.urandom(6).hex()}")
        tag = self._node.partition(".")[0]
        try:
            shutil.copy2(source, draft)
            for number in count():
                label = "" if number == 0 else f".{tag}" if number == 1 else f".{tag}.{number}"
                name = target.with_name(target.stem + label + target.suffix)
                try:
                    os.link(draft, name)
                except FileExistsError:
                    if not (number and filecmp.cmp(draft, name, shallow=False)):
                        continue
                break
        finally:
            draft.unlink(missing_ok=True)
        return name != target
