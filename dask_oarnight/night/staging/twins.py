"""Leaves one copy of each file that the run made twice.

On one disk, a task that runs again writes over its first try. On two nodes' scratch it leaves twins, of which the first
may be half a file. But each node may also have a file of its own under one name, such as a log, and those must all stay.
In doubt, both stay.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.night.staging import copies
from dask_oarnight.night.staging.copies import Copy
from dask_oarnight.runs import files, placing
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History

_BLOCK, _HEAD = 2**20, 2**12


def holds_all_of(later: Path, earlier: Path) -> bool:
    """Whether the earlier file is the later one, whole or cut short."""
    with earlier.open("rb") as old, later.open("rb") as new:
        return all(block == new.read(len(block)) for block in iter(lambda: old.read(_BLOCK), b""))


class _Clash:
    """The copies that are still as the run delivered them for one path, oldest first, and where each is."""

    def __init__(self, target: Path, listed: list[Copy]) -> None:
        self.target = target
        names = {target, *(target.with_name(copy.name) for copy in listed)}
        names |= {self._name_in(copy.attempt) for copy in listed}
        found = {copies.identity(name): name for name in names}
        delivered = {copy.identity: copy for copy in listed if copy.identity in found}
        in_order = sorted(delivered.values(), key=lambda copy: (copy.attempt, copy.changed))
        self.places = {copy: found[copy.identity] for copy in in_order}
        self._heads: dict[Copy, bytes] = {}
        self._compared: dict[tuple[Copy, Copy], bool] = {}

    def _name_in(self, attempt: int) -> Path:
        return self.target.with_name(f"{self.target.stem}.attempt{attempt}{self.target.suffix}")

    def _head(self, copy: Copy) -> bytes:
        """Each node's log is compared with each other's."""
        if copy not in self._heads:
            with self.places[copy].open("rb") as file:
                self._heads[copy] = file.read(_HEAD)
        return self._heads[copy]

    def holds_all_of(self, new: Copy, old: Copy) -> bool:
        if not self._head(new).startswith(self._head(old)):
            return False
        if (new, old) not in self._compared:
            self._compared[new, old] = holds_all_of(self.places[new], self.places[old])
        return self._compared[new, old]

    def is_version_of(self, new: Copy, old: Copy) -> bool:
        """By what holds between attempts too."""
        has_same_author = not set(old.makers.sure).isdisjoint(new.makers.sure)
        return has_same_author or placing.is_piece(self.target.name) or self.holds_all_of(new, old)

    def are_twins(self, new: Copy, old: Copy) -> bool:
        """Within an attempt. The task that ran on both nodes may only have run beside those that wrote."""
        if set(old.makers.possible).isdisjoint(new.makers.possible):
            return False
        return self.is_version_of(new, old) or not (self._may_be_a_log(old) or self._may_be_a_log(new))

    def _may_be_a_log(self, copy: Copy) -> bool:
        """Programs append unseen, and what they append is lines. With no time of birth, any file may be old."""
        with self.places[copy].open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            return not copy.born or file.read() in (b"\n", b"")

    def give_name(self) -> None:
        """Whoever opens the file by its own name gets the last attempt's, as on one disk."""
        *_, last = self.places
        for copy, place in self.places.items():
            is_outdated = place == self.target and copy.attempt < last.attempt
            if is_outdated and not os.path.lexists(self._name_in(copy.attempt)):
                self.places[copy] = place.rename(self._name_in(copy.attempt))
        if not os.path.lexists(self.target):
            self.places[last] = self.places[last].rename(self.target)


class Twins:
    """The supervisor's. It judges the copies of all attempts, since a job may be killed before it has judged its own."""

    def __init__(self, folder: RunFolder, home: Path) -> None:
        self._folder, self._home = folder, home
        self._set_aside: list[str] = []
        self._shared: list[str] = []

    def settle(self) -> Iterator[str]:
        """After the nodes have delivered. Yields what the user should know."""
        for target, listed in self._clashes().items():
            self._settle_one(_Clash(Path(target), listed))
        if self._set_aside:
            yield (
                "stage_out: work that was done again made some files twice. The later versions have the names, "
                f"and the earlier are kept as {text.some_of(self._set_aside, 3)}."
            )
        if self._shared:
            yield (
                "stage_out overwrites nothing: where a name was taken, that of a node or an attempt was added to it. "
                f"That happened to {text.some_of(self._shared, 5)}."
            )

    def _clashes(self) -> dict[str, list[Copy]]:
        directory, found = self._folder.copy_lists, defaultdict(list)
        targets = {copy.target for copy in copies.read(directory) if copy.name != copy.target}
        for copy in copies.read(directory) if targets else ():
            if copy.target in targets:
                found[copy.target].append(copy)
        for parent in {os.path.dirname(target) for target in targets}:
            files.see_new_files(Path(parent))
        return found

    def _settle_one(self, clash: _Clash) -> None:
        for old in list(clash.places):
            others = (copy for copy in clash.places if copy != old)
            if heir := next((new for new in others if self._replaces(new, old, clash)), None):
                self._remove(old, heir, clash)
        if clash.places:
            clash.give_name()
        if set(clash.places.values()) - {clash.target}:
            self._shared.append(str(self._relative(clash.target)))

    def _replaces(self, new: Copy, old: Copy, clash: _Clash) -> bool:
        if new.attempt != old.attempt:
            return new.attempt > old.attempt and clash.is_version_of(new, old)
        if new.node == old.node:
            return new.changed >= old.changed
        attempt = self._history.attempt(old.attempt)
        if any(old.changed < restart.time < new.born for restart in attempt.restarts):
            return True
        if not clash.are_twins(new, old):
            return False
        if clash.holds_all_of(new, old) or clash.holds_all_of(old, new):
            return clash.holds_all_of(new, old)
        # A node that is cut off works on for a while, and may get to the file after its stand-in.
        failed = {trouble.host for trouble in attempt.node_troubles}
        return (old.node not in failed, old.changed) < (new.node not in failed, new.changed)

    @cached_property
    def _history(self) -> History:
        return self._folder.history()

    def _remove(self, old: Copy, heir: Copy, clash: _Clash) -> None:
        if clash.holds_all_of(heir, old):
            clash.places.pop(old).unlink()
            return
        place, label = clash.places.pop(old), f"{old.attempt}-{old.node}"
        # By renaming, which needs no room. With another ending, no search for such files finds it.
        aside = self._home / f"replaced.{self._folder.id}" / f"{self._relative(clash.target)}.{label}"
        if place.stat().st_dev != self._home.stat().st_dev:
            aside = place.with_name(f".{clash.target.name}.{label}")
        aside.parent.mkdir(parents=True, exist_ok=True)
        self._set_aside.append(os.path.relpath(place.rename(aside), self._home))

    def _relative(self, path: Path) -> Path:
        """A folder that is a link may lead out of the working directory."""
        return path.relative_to(self._home if path.is_relative_to(self._home) else "/")
