"""What all of an attempt's results rest on. If any of it changes, the next attempt starts a new folder."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing.program import installed_content, installed_records
from dask_oarnight.freezing.selection import CODE
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.options.request import Request
from dask_oarnight.runs.events import Started
from dask_oarnight.runs.history import History
from dask_oarnight.runs.past import Past
from dask_oarnight.saving.dependencies import code_changes, stamps
from dask_oarnight.saving.dependencies.packages import TOOLS


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _files(paths: Iterable[str]) -> Iterator[str]:
    for top in paths:
        if os.path.isdir(top):
            for root, _, names in os.walk(top, followlinks=True):
                yield from (os.path.join(root, name) for name in names)
        else:
            yield top


def _stats(paths: Iterable[str]) -> list[tuple[str, int, int]]:
    found = []
    for path in paths:
        try:
            stat = os.stat(path)
            found.append((path, stat.st_size, stat.st_mtime_ns))
        except OSError:
            found.append((path, -1, -1))
    return sorted(found)


def changed_packages(snapshot: Snapshot) -> dict[str, str]:
    """Loaded or not, those that can change what a task computes."""
    return {name: version for name, version in snapshot.changed_packages().items() if name not in TOOLS}


def _records(snapshot: Snapshot) -> dict[str, Path]:
    installed = installed_records(snapshot.program.package_path)
    return {name: installed[name] for name in snapshot.packages.keys() & installed.keys() - TOOLS}


def _package_digests(snapshot: Snapshot) -> dict[str, str]:
    """Of the packages that were there when it was frozen, as they are now."""
    contents = {name: installed_content(path) for name, path in _records(snapshot).items()}
    return {"packages": _digest(changed_packages(snapshot)), "installed": _digest(contents)}


class Conditions:
    """The code, packages and inputs of one attempt, as digests.

    ``came_home`` tells whether ``stage_out`` could have put a file where it is.
    """

    def __init__(
        self,
        history: History,
        number: int,
        snapshot: Snapshot,
        request: Request,
        came_home: Callable[[str], bool],
    ) -> None:
        self._past = Past(lambda: history, number)
        self._history, self._snapshot = history, snapshot
        # Code that is not frozen may differ from one attempt to the next.
        self._live = snapshot.live_code() if snapshot.is_live else []
        self._staged = [
            path for path in _files(request.stage_in) if not (came_home(path) and self._is_output(path))
        ]
        self._version = version = history.code_version(number)
        # The first release recorded only "code", "packages" and "inputs".
        self.digests: dict[str, int | str] = {
            "code": _digest([version, _stats(self._live)]) if snapshot.is_live else version,
            "inputs": _digest(_stats(_files(request.inputs))),
            "sources": _digest([version, _stats(path for path in self._live if path.endswith(CODE))]),
            "staged": _digest(_stats(self._staged)),
            **_package_digests(snapshot),
        }

    def _is_output(self, path: str) -> bool:
        return self._past.is_during_an_attempt(stamps.dates(path).changed)

    def choose_folder(self) -> tuple[str, list[str]]:
        """The name of this attempt's folder of results, and what has changed since the last attempt."""
        last = self._history.last_start(self._past.attempt)
        if not last:
            return _digest(self.digests), []
        ran = self._history.code_run_by(last.attempt)
        vouched = self._past.vouched_version(last.attempt, ran)
        is_vouched = vouched == self._version
        # The results of earlier releases do not say which packages they loaded. Today's do.
        has_new_packages = not is_vouched and self._has_new_packages(last, ran)
        since = self._past.attempt if has_new_packages else last.results.get("packages since", 0)
        self.digests["packages since"] = since
        verdicts = {
            "code": not is_vouched and self._has_new_code(last, vouched or ran),
            "inputs": self._differs(last, "inputs"),
            "stage_in files": self._differs(last, "staged", self._staged),
        }
        if changed := [name for name, has_changed in verdicts.items() if has_changed]:
            return _digest([self.digests, self._past.attempt]), changed
        return str(last.results["folder"]), []

    def _differs(self, last: Started, name: str, paths: Iterable[str] = ()) -> bool:
        """Where the last attempt recorded no such digest, the dates of ``paths`` decide."""
        before = last.results
        if name in before:
            return bool(before[name] != self.digests[name])
        return any(self._past.is_after_start(last.attempt, stamps.dates(path).changed) for path in paths)

    def _has_new_code(self, last: Started, sound: int) -> bool:
        """``sound`` is the newest version with which the results are known to hold."""
        if sound != self._version:
            copies = {path: self._snapshot.tree + path for path in self._snapshot.copies}
            try:
                old = self._snapshot.other_version(sound)
                return bool(code_changes.changes(old, self._snapshot.program, copies, self._past))
            except DamagedRun:
                return True
        if "sources" not in last.results:
            return self._differs(last, "code")
        # A settings file that the run itself wrote is its output. A call that reads one has it among its dependencies.
        settings = [path for path in self._live if not path.endswith(CODE)]
        is_edited = any(
            self._past.is_after_end(last.attempt, stamps.dates(path).changed) for path in settings
        )
        return is_edited or self._differs(last, "sources")

    def _has_new_packages(self, last: Started, ran: int) -> bool:
        """One that was added since, perhaps as the fix, was no part of any result."""
        snapshot = self._snapshot
        with suppress(DamagedRun):  # Today's list then decides, in which an added package is a change.
            snapshot = snapshot if ran == self._version else snapshot.other_version(ran)
        now = _package_digests(snapshot)
        if "installed" in last.results:
            return any(last.results.get(name) != digest for name, digest in now.items())
        records = map(str, _records(snapshot).values())
        return last.results.get("packages") != now["packages"] or self._differs(last, "installed", records)
