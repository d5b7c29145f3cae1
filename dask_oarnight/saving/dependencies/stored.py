"""What a saved result rests on besides its key, as it is stored."""

import hashlib
import json
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from dask_oarnight.runs import files
from dask_oarnight.saving.dependencies.stamps import Stamp


class Use(str, Enum):
    """What a call had to do with a file."""

    # Or only looked at, which an absent file can be too.
    READ = "read"
    # Even if it is frozen: as a compiled library, or opened for update and left as it was.
    READ_LIVE = "read live"
    # Its digest is that of the path to which its links led.
    RESOLVED = "resolved"
    WRITTEN = "written"
    # Changed in place, or perhaps by another call. It is not this call's alone, so it is never put back.
    EDITED = "edited"
    # Its stamp is that of what came last, once the task had added its part.
    APPENDED = "appended"
    # Under scratch, for stage_out: written whole, or appended to.
    STAGED = "staged"
    STAGED_LOG = "staged log"
    # Only in the results of releases that had no observer. See ``older``.
    NAMED = "named"
    MENTIONED = "mentioned"
    STAGED_UNSEEN = "staged unseen"


class FileEntry(NamedTuple):
    """A file, as the call left it."""

    path: str
    use: Use
    stamp: Stamp

    @classmethod
    def from_json(cls, stored: list[Any]) -> "FileEntry":
        return cls(stored[0], Use(stored[1]), Stamp(*stored[2]))


class FolderEntry(NamedTuple):
    """The names in a folder that the call listed."""

    path: str
    # Older results have other values than these two.
    cover: str = "names"
    newest: int = 0
    digest: str = ""


@lru_cache(16)
def _encoded(items: tuple[tuple[str, Any], ...]) -> bytes:
    """Most small tasks have equal dependencies, and encoding them each time would show."""
    return json.dumps(dict(items)).encode()


@dataclass
class Dependencies:
    """A result may be reused only while all of this holds. A *list* is the name of one of the ``SharedLists``."""

    files: list[FileEntry] = field(default_factory=list)
    folders: list[FolderEntry] = field(default_factory=list)
    # The working directory, if a path was relative to it.
    directory: str | None = None
    # Lists of the modules, packages and compiled libraries that were loaded.
    modules: tuple[str, ...] = ()
    # How the script had seeded the global generators, if the call drew from its copies of them.
    seeds: list[str] | None = None
    # The call changed the copies of its globals, which only a call that is a task by itself may do.
    needs_own_task: bool = False
    # False in the results of earlier releases, which have none of what follows.
    is_observed: bool = False
    # Lists of the files that earlier work may have kept in the process's memory.
    inherited: tuple[str, ...] = ()
    # A digest of each variable that it read; and a list of all, if it may have read any.
    variables: dict[str, str] = field(default_factory=dict)
    environment: str | None = None
    # A digest of what had been sent to its worker to run: by ``client.run``, or as a plugin.
    set_up: str = ""
    # By label, a digest of what it could reach in the process and its key does not hold.
    state: dict[str, str] = field(default_factory=dict)
    # Those of the labels whose modules nothing had changed since their import.
    as_imported: tuple[str, ...] = ()
    # For a call in the script itself, a digest of the statements that had run.
    statements: str = ""
    # The names of the user's cached functions that it can reach.
    caches: tuple[str, ...] = ()

    def include(self, inner: "Dependencies") -> None:
        """A call rests on all that the calls within it rest on. For a file that it touched, it knows best."""
        own = {entry.path for entry in self.files}
        self.files += [entry for entry in inner.files if entry.path not in own]
        self.folders = list(dict.fromkeys([*self.folders, *inner.folders]))
        self.modules = tuple(dict.fromkeys([*self.modules, *inner.modules]))
        self.inherited = tuple(dict.fromkeys([*self.inherited, *inner.inherited]))
        self.caches = tuple(dict.fromkeys([*self.caches, *inner.caches]))
        self.variables = inner.variables | self.variables
        self.environment = self.environment or inner.environment
        self.directory = self.directory or inner.directory

    def to_bytes(self) -> bytes:
        stored = {name: value for name, value in vars(self).items() if value}
        try:
            return _encoded(tuple(stored.items()))
        except TypeError:
            return json.dumps(stored).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Dependencies":
        # Earlier releases named so what a call had reached through ``__file__``.
        stored = json.loads(content.replace(b'"//frozen/tree/', b'"/'))
        entries = list(map(FileEntry.from_json, stored.pop("files", ())))
        return cls(entries, [FolderEntry(*entry) for entry in stored.pop("folders", ())], **stored)


class SharedLists:
    """What is long, and the same for many results, is kept once, in a file that is named by its digest."""

    def __init__(self, results: str) -> None:
        self._folder = Path(results, "modules")
        self._known: dict[str, Any] = {}

    def put(self, content: object) -> str:
        text = json.dumps(content, sort_keys=True)
        name = hashlib.sha256(text.encode()).hexdigest()[:16]
        if name not in self._known:
            if not (self._folder / name).exists():
                for folder in (self._folder.parent, self._folder):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                files.publish(self._folder / name, text)
            self._known[name] = json.loads(text)
        return name

    def get(self, name: str) -> Any:
        """Raises if it cannot be read."""
        if name not in self._known:
            self._known[name] = json.loads(files.read_bytes(self._folder / name))
        return self._known[name]

    def names(self) -> list[str]:
        return [path.name for path in self._folder.glob("[0-9a-f]*")]
