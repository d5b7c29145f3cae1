"""Copies data to a node's scratch, and brings files home from it."""

import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from dask_oarnight import text
from dask_oarnight.freezing import view
from dask_oarnight.night.staging.copies import CopyList
from dask_oarnight.night.staging.patterns import Pattern, compiled
from dask_oarnight.night.staging.placement import Placement
from dask_oarnight.runs import files

_COPIES_AT_ONCE = 4


@dataclass
class Delivery:
    """How bringing one node's files home went."""

    notes: list[str] = field(default_factory=list)
    # If any, scratch holds the only copy of something.
    failures: list[str] = field(default_factory=list)
    lacks_room: bool = False

    @property
    def failure(self) -> str:
        return text.some_of(dict.fromkeys(self.failures), 3)


def _version(path: Path) -> tuple[int, ...]:
    """Unlike the time of modification, that of the last change cannot be set back."""
    status = path.stat() if path.is_file() else path.lstat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Staging:
    """One node's scratch: what was copied into it, and what has gone home."""

    def __init__(self, scratch: Path, node: str, placement: Placement, copies: CopyList) -> None:
        self._scratch, self._node, self._placement, self._copies = scratch, node, placement, copies
        self._inputs: dict[Path, tuple[int, ...]] = {}
        self._delivered: dict[Path, tuple[int, ...]] = {}
        self._matched: set[str] = set()
        # Those that this delivery has made, or found.
        self._folders: set[Path] = set()
        # The input that another thread is still copying.
        self._arriving: Path | None = None

    def bring_in(self, paths: Iterable[str]) -> None:
        for source in map(Path, paths):
            target = self._scratch / source.name
            self._arriving = target
            try:
                if source.is_dir():
                    shutil.copytree(source, target, dirs_exist_ok=True)
                else:
                    shutil.copy2(source, target)
            finally:
                # Half a copy is no result either.
                copied = [path for path in (target, *target.rglob("*")) if path.exists()]
                self._inputs |= {path: _version(path) for path in copied}
                self._arriving = None

    def remove_inputs(self) -> None:
        """Before they are brought in again."""
        for path in self._inputs:
            if not path.is_dir():
                path.unlink(missing_ok=True)
        self._inputs.clear()

    def unmatched(self, patterns: Iterable[str]) -> list[str]:
        return [pattern for pattern in patterns if pattern not in self._matched]

    def bring_home(self, patterns: Iterable[str], home: Path) -> Delivery:
        """Copy what matches, except what is as it came, or as it went home before."""
        delivery = Delivery()
        self._folders.clear()
        with view.suspended():
            due = dict(self._due(patterns, delivery))

        def deliver(source: Path) -> None:
            with self._noting_failure(source, delivery):
                target = self._placement.target(home, source.relative_to(self._scratch), source.is_dir())
                delivery.notes.extend(self._deliver(source, target))
                self._delivered[source] = due[source]

        # A file server's delay is paid for each file.
        with self._copies.opened(self._scratch, due), ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:
            list(pool.map(deliver, due))
        if delivery.failures:
            delivery.notes.append(
                f"stage_out could not write in {home}: {delivery.failure}. "
                f"The files are kept in {self._scratch} on {self._node}, until the site clears that disk."
            )
        delivery.notes = list(dict.fromkeys(delivery.notes))
        return delivery

    def _due(self, patterns: Iterable[str], delivery: Delivery) -> Iterator[tuple[Path, tuple[int, ...]]]:
        for pattern in patterns:
            for source in self._find(self._scratch, compiled(pattern), delivery):
                if self._arriving and source.is_relative_to(self._arriving):
                    continue
                with self._noting_failure(source, delivery):
                    version = _version(source)
                    if version == self._inputs.get(source):
                        continue
                    if source.is_file() or source.is_symlink():
                        self._matched.add(pattern)
                    if version != self._delivered.get(source):
                        yield source, version

    @contextmanager
    def _noting_failure(self, source: Path, delivery: Delivery) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            delivery.failures.append(f"{source.relative_to(self._scratch)} ({error.strerror or error})")
            delivery.lacks_room |= files.is_lack_of_room(error)

    def _find(self, folder: Path, pattern: Pattern, delivery: Delivery) -> Iterator[Path]:
        """Files, empty folders, and the links that are not followed."""
        try:
            entries = {path: path.relative_to(self._scratch) for path in sorted(folder.iterdir())}
            named = {path for path, relative in entries.items() if pattern.names(relative)}
            on_the_way = named | {path for path, relative in entries.items() if pattern.passes(relative)}
            folders = {path for path in on_the_way if self._is_entered(path, pattern)}
        except FileNotFoundError:
            return
        except OSError as error:
            delivery.failures.append(f"{folder.relative_to(self._scratch)} ({error.strerror})")
            return
        if not entries and folder != self._scratch and pattern.names(folder.relative_to(self._scratch)):
            yield folder
        for path in entries:
            if path in folders:
                yield from self._find(path, pattern, delivery)
            elif path in named and (os.path.isfile(path) or os.path.islink(path)):
                yield path

    def _is_entered(self, path: Path, pattern: Pattern) -> bool:
        if not path.is_symlink():
            return path.is_dir()
        if not os.path.isdir(path):
            return False
        destination = path.resolve()
        if any(parent.resolve() == destination for parent in path.parents):
            return False
        if destination.is_relative_to(self._scratch.resolve()):
            return True
        # It may lead to a whole data set, so the pattern must spell out the way to it.
        return pattern.spells_out(path.relative_to(self._scratch))

    def _deliver(self, source: Path, target: Path) -> list[str]:
        """Publish a whole copy under the first name that is free. Returns what the user should know."""
        if source.is_dir() and not source.is_symlink():
            target.mkdir(parents=True, exist_ok=True)
            return []
        if target.parent not in self._folders:
            target.parent.mkdir(parents=True, exist_ok=True)
            self._folders.add(target.parent)
        if not source.is_file():
            return self._deliver_link(source, target)
        draft = target.with_name(f".oarnight-{os.urandom(6).hex()}")
        try:
            with view.suspended():  # Only the final name can be that of a frozen file.
                shutil.copyfile(source, draft)
                with suppress(OSError):  # Some file systems have no modes or dates to set.
                    shutil.copystat(source, draft)
            self._name(draft, source, target)
        finally:
            with view.suspended():
                draft.unlink(missing_ok=True)
        return []

    def _name(self, draft: Path, source: Path, target: Path) -> None:
        for name in self._names(target):
            self._copies.add(source, draft, target, name)
            if name == target and self._placement.is_superseded(target, draft):
                os.replace(draft, target)
                return
            if _publish(draft, name):
                return
            if name != target and name.is_file() and filecmp.cmp(draft, name, shallow=False):
                return

    def _deliver_link(self, source: Path, target: Path) -> list[str]:
        destination = os.readlink(source)
        # A link holds no data, so a home that cannot take it loses only what the note says.
        with suppress(OSError):
            target.symlink_to(destination)
        relative = source.relative_to(self._scratch)
        return [f"stage_out did not follow the link {relative}, which leads to {destination}."]

    def _names(self, target: Path) -> Iterator[Path]:
        yield target
        tag = self._node.partition(".")[0]
        for number in count(1):
            label = f".{tag}" if number == 1 else f".{tag}.{number}"
            yield target.with_name(target.stem + label + target.suffix)


def _publish(draft: Path, name: Path) -> bool:
    """Give the draft that name, unless it is taken. Other nodes may be trying the same one."""
    try:
        try:
            os.link(draft, name)
        except FileExistsError:
            raise
        except OSError:
            # No hard links here. An empty file under the name would pass for a result, so the claim has another.
            claim = name.with_name(f".{name.name[:200]}.oarnight-claim")
            claim.touch(exist_ok=False)
            try:
                if os.path.lexists(name):
                    return False
                os.replace(draft, name)
            finally:
                claim.unlink()
    except FileExistsError:
        return False
    return True
