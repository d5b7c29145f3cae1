"""Where ``stage_out`` puts each folder of scratch, so that it never mixes with one from before the run.

A folder that is new goes straight to its name. Otherwise the nodes fill one beside it, and once all have finished the
supervisor, which alone can see the whole, merges the two unless they would mix.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from dask_oarnight.night.staging.twins import holds_all_of
from dask_oarnight.runs import files, placing
from dask_oarnight.runs.folder import RunFolder

# What each mark starts with. The folder's name follows.
_STRAIGHT, _BESIDE = "straight:", "beside:"


class Placement:
    """For one attempt. All nodes and attempts of the run follow the first choice that was made for a folder."""

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt
        self._merged = folder.placed / "merged.json"
        self._tops: dict[Path, Path] = {}

    def target(self, home: Path, relative: Path, is_folder: bool) -> Path:
        top, *rest = relative.parts
        if not rest and not is_folder:
            return home / top
        if home / top not in self._tops:
            self._tops.setdefault(home / top, self._choose(home / top))
        return self._tops[home / top].joinpath(*rest)

    def _choose(self, top: Path) -> Path:
        is_taken = os.path.lexists(top) and (not top.is_dir() or any(top.iterdir()))
        choice = (_BESIDE if is_taken else _STRAIGHT) + top.name
        mark = self._folder.placed / hashlib.sha256(os.fsencode(top.name)).hexdigest()[:16]
        with suppress(OSError):  # On a full disk, each node chooses for itself.
            mark.parent.mkdir(mode=0o700, exist_ok=True)
            if not files.first_to_mark(mark, choice):
                choice = os.readlink(mark)
        return top if choice.startswith(_STRAIGHT) else placing.beside(top, self._folder.id)

    @cached_property
    def _began(self) -> float:
        return self._folder.history().attempt(self._attempt).start or 0

    def is_superseded(self, target: Path, new: Path) -> bool:
        """Whether an earlier attempt's copy goes at once, so that the disk need not hold both."""
        is_in_own_folder = any(map(target.is_relative_to, list(self._tops.values())))
        if self._attempt == 1 or not is_in_own_folder or not target.is_file():
            return False
        is_earlier = target.stat().st_mtime < self._began
        return is_earlier and (placing.is_piece(target.name) or holds_all_of(new, target))

    def take_back(self) -> None:
        """Before the nodes deliver: what earlier attempts merged is judged again, with what comes now."""
        for top, paths in files.read_json(self._merged).items():
            for path in map(Path, paths):
                with suppress(FileNotFoundError):  # The user has moved it.
                    target = placing.beside(Path(top), self._folder.id) / path.relative_to(top)
                    if os.path.lexists(path) and not os.path.lexists(target):
                        target.parent.mkdir(parents=True, exist_ok=True)
                        path.rename(target)
        self._merged.unlink(missing_ok=True)

    def settle(self, home: Path) -> Iterator[str]:
        """After the nodes have delivered. Yields what the user should know."""
        merged: dict[str, list[str]] = {}
        files.see_new_files(self._folder.placed)
        choices = (os.readlink(mark) for mark in self._folder.placed.glob("*") if mark.is_symlink())
        try:
            for top in [
                home / choice.removeprefix(_BESIDE) for choice in choices if choice.startswith(_BESIDE)
            ]:
                new = placing.beside(top, self._folder.id)
                files.see_new_files(new.parent)
                if not new.exists():
                    continue
                if not os.path.lexists(top):
                    top.mkdir()
                if placing.would_mix(new, top):
                    yield f"stage_out: {top} holds files from before, so this run's are in {new}."
                else:
                    merged.setdefault(str(top), []).extend(map(str, placing.merge(new, top)))
        finally:
            if merged:
                with suppress(OSError):  # A later attempt's files then go beside these.
                    files.publish_json(self._merged, merged)
