"""The entries that wait in Sacred's databases, and the claims on them.

A claim is the ``oarnight`` field of an entry. While it is ``held``, nobody else takes the entry.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from pathlib import Path

from dask_oarnight.campaigns.databases import Database, Document
from dask_oarnight.errors import DamagedRun
from dask_oarnight.runs import files
from dask_oarnight.runs.campaign_files import SACRED
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.states import LIVE
from dask_oarnight.tracking.refresh import refresh_status

WAITING = ("QUEUED", "INTERRUPTED")
UNDER_WAY = ["INITIALIZING", "RUNNING"]
# A job renews its claims far more often. One that is silent for this long is dead.
LEASE = timedelta(minutes=10)
_SETTINGS = ("statuses", "experiments", "directory")


@dataclass(frozen=True)
class Entry:
    """One of Sacred's runs, by its id."""

    # Its database's place in the queue's list.
    index: int
    database: Database
    id: int

    def __str__(self) -> str:
        return f"Entry {self.id} of {self.database}"


@dataclass(frozen=True)
class Queue:
    """The entries of several databases that one campaign may take."""

    databases: Sequence[Database]
    statuses: Sequence[str]
    # Names, in which * matches any text.
    experiments: Sequence[str]
    # Where it was booked from, as the booking machine names it.
    directory: str = "/"
    # At night: who is asking, and the attempt before which its failures are forgiven.
    run: str = ""
    attempt: int = 0
    failures_count_from: int = 1

    def stored(self) -> dict[str, str]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return {SACRED: json.dumps(settings | {"databases": list(map(asdict, self.databases))})}

    @classmethod
    def load(cls, folder: RunFolder) -> "Queue":
        stored = files.read_json(folder.campaign / SACRED)
        if not stored:
            raise DamagedRun(f"Cannot read {folder.campaign / SACRED}. Book the queue again.")
        return cls(
            [Database(**fields) for fields in stored["databases"]], *map(stored.__getitem__, _SETTINGS)
        )

    def for_job(self, folder: RunFolder, attempt: int) -> "Queue":
        return replace(
            self, run=folder.id, attempt=attempt, failures_count_from=folder.history().failures_count_from
        )

    @property
    def _job(self) -> str:
        return f"{self.run}/{self.attempt}"

    @property
    def _held_here(self) -> Document:
        return {"oarnight.run": self.run, "oarnight.attempt": self.attempt, "oarnight.held": True}

    def _experiments(self) -> Document:
        patterns = [".*".join(map(re.escape, name.split("*"))) for name in self.experiments]
        return {"experiment.name": {"$regex": f"^(?:{'|'.join(patterns)})$"}} if patterns else {}

    def _waiting(self) -> Document:
        # An entry that is killed wherever it runs must not take the whole night.
        interrupted = {"status": "INTERRUPTED", "oarnight.jobs": {"$ne": self._job}}
        kinds: list[Document] = [
            interrupted if "INTERRUPTED" in self.statuses else interrupted | {"oarnight.run": self.run},
            {
                "status": "FAILED",
                "oarnight.run": self.run,
                "oarnight.attempt": {"$lt": self.failures_count_from},
            },
        ]
        if "QUEUED" in self.statuses:
            kinds.append({"status": "QUEUED"})
        return {"$or": kinds, "oarnight.held": {"$ne": True}, **self._experiments()}

    def _in_order(self, database: Database, limit: int | None = None) -> list[Document]:
        shown = {"priority": {"$ifNull": ["$meta.priority", 0]}, "status": 1}
        shown |= {f"experiment.{key}": 1 for key in ("name", "base_dir", "mainfile")}
        steps: list[Document] = [{"$match": self._waiting()}, {"$project": shown}]
        steps.append({"$sort": {"priority": -1, "_id": 1}})
        if limit:
            steps.append({"$limit": limit})
        with database.speaking():
            return list(database.runs.aggregate(steps))

    def waiting(self, limit: int | None = None) -> list[tuple[Entry, Document]]:
        """Highest priority first; then by database, then oldest first."""
        found = [
            (Entry(index, database, document["_id"]), document)
            for index, database in enumerate(self.databases)
            for document in self._in_order(database, limit)
        ]
        return sorted(found, key=lambda pair: -pair[1]["priority"])[:limit]

    def count(self, query: Document | None = None) -> int:
        number = 0
        for database in self.databases:
            with database.speaking():
                number += database.runs.count_documents(query or self._waiting())
        return number

    def count_under_way(self) -> int:
        return self.count(self._held_here | {"status": {"$in": UNDER_WAY}})

    def count_retrying(self) -> int:
        return self.count(self._held_here | {"status": {"$in": ["FAILED", "INTERRUPTED"]}})

    def count_failed(self) -> int:
        return self.count(
            {
                "status": "FAILED",
                "oarnight.run": self.run,
                "oarnight.attempt": {"$gte": self.failures_count_from},
            }
        )

    def held_by(self, task: int) -> Entry | None:
        for index, database in enumerate(self.databases):
            with database.speaking():
                if found := database.runs.find_one(self._held_here | {"oarnight.task": task}, {"_id": 1}):
                    return Entry(index, database, found["_id"])
        return None

    def claim(self, task: int, place: Document) -> Entry | None:
        """The entry that this task began on another node, or else the first that waits."""
        if entry := self.held_by(task):
            unfinished = {"status": {"$in": [*UNDER_WAY, "FAILED", "INTERRUPTED"]}}
            if self._take(entry, self._held_here | unfinished, task, place):
                return entry
            self.release(entry)
            return None
        # Many workers ask at once. One that loses an entry tries the next.
        while candidates := self.waiting(limit=32):
            for entry, _ in candidates:
                if self._take(entry, self._waiting(), task, place):
                    return entry
        return None

    def _take(self, entry: Entry, condition: Document, task: int, place: Document) -> bool:
        claim = self._held_here | {
            f"oarnight.{key}": value for key, value in (place | {"task": task}).items()
        }
        change = {
            "$set": claim | {"status": "INITIALIZING"},
            "$unset": {"fail_trace": "", "stop_time": ""},
            "$addToSet": {"oarnight.jobs": self._job},
            "$currentDate": {"oarnight.renewed": True},
        }
        with entry.database.speaking():
            return entry.database.runs.update_one({"_id": entry.id} | condition, change).matched_count == 1

    def status(self, entry: Entry) -> str | None:
        with entry.database.speaking():
            return (entry.database.runs.find_one({"_id": entry.id}, {"status": 1}) or {}).get("status")

    def mark(self, entry: Entry, **fields: object) -> None:
        with entry.database.speaking():
            entry.database.runs.update_one({"_id": entry.id} | self._held_here, {"$set": fields})

    def release(self, entry: Entry, failure_stands: bool = False) -> None:
        _release(entry.database, {"_id": entry.id} | self._held_here, failure_stands)

    def release_all(self) -> None:
        for database in self.databases:
            _release(database, self._held_here)

    def renew(self) -> None:
        for database in self.databases:
            with database.speaking():
                database.runs.update_many(self._held_here, {"$currentDate": {"oarnight.renewed": True}})

    def abandoned(self, state_directory: Path) -> Iterator[tuple[Database, Document]]:
        """For each job that died holding entries, the query that finds them."""
        for database in self.databases:
            with database.speaking():
                # The server's clock, since it wrote the dates.
                now = database.client.admin.command("isMaster")["localTime"]
                claims = database.runs.find({"oarnight.held": True}, {"oarnight": 1}).sort("oarnight.renewed")
                latest = {
                    (c["oarnight"]["run"], c["oarnight"]["attempt"]): c["oarnight"]["renewed"] for c in claims
                }
            for (run, attempt), renewed in latest.items():
                is_live = (
                    attempt == self.attempt if run == self.run else _is_live(state_directory, run, attempt)
                )
                if is_live is False or (is_live is None and now - renewed > LEASE):
                    yield database, {"oarnight.run": run, "oarnight.attempt": attempt, "oarnight.held": True}

    def recover(self, state_directory: Path) -> None:
        for database, query in self.abandoned(state_directory):
            _release(database, query)


def _is_live(state_directory: Path, run: str, attempt: int) -> bool | None:
    """None if only the lease can tell: the run is elsewhere, or its end may not have been recorded."""
    with suppress(DamagedRun):  # It is not in this state directory.
        if run.isalnum():
            history = refresh_status(RunFolder(StatePaths(state_directory).runs / run)).history
            if history.attempt(attempt).status not in LIVE:
                return False
    return None


def _release(database: Database, held: Document, failure_stands: bool = False) -> None:
    """Whatever was cut short becomes resumable; so does a failure that still had other nodes to try."""
    unfinished = UNDER_WAY if failure_stands else [*UNDER_WAY, "FAILED"]
    with database.speaking():
        database.runs.update_many(held | {"status": {"$in": unfinished}}, {"$set": {"status": "INTERRUPTED"}})
        database.runs.update_many(held, {"$set": {"oarnight.held": False}})
