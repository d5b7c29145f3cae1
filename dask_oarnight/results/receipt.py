"""What a saved result rests on besides its key, as it is stored."""

import json
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from dask_oarnight.results.stamps import Stamp


class Use(str, Enum):
    """What a call had to do with a file."""

    READ = "read"
    WRITTEN = "written"
    # Its stamp is that of what came last, once the task had added its part.
    APPENDED = "appended"
    # Held by name. Compiled code or a child process may have opened it.
    NAMED = "named"
    # As NAMED, but more likely to be another task's output than this one's input.
    MENTIONED = "mentioned"
    # Under scratch, for stage_out: written whole, appended to, or written by code that cannot be watched.
    STAGED = "staged"
    STAGED_LOG = "staged log"
    STAGED_UNSEEN = "staged unseen"


class Cover(str, Enum):
    """How much of a folder counts."""

    NAMES = "names"
    # With their sizes and dates: its own files, or all those below it.
    FILES = "files"
    TREE = "tree"
    # The tree, without what the run added to it later.
    TREE_SO_FAR = "tree so far"
    # The files below it that the run did not write.
    INPUTS = "inputs"


class FileEntry(NamedTuple):
    """A file, as the call left it."""

    path: str
    use: Use
    stamp: Stamp


class FolderEntry(NamedTuple):
    """A folder, as the call left it."""

    path: str
    cover: Cover
    # The date of the newest file that the digest covers.
    newest: int
    digest: str


@lru_cache(1)
def _modules_alone(*names: str) -> bytes:
    """The receipt of most small tasks, for which encoding it each time would show."""
    return json.dumps({"modules": names}).encode()


@dataclass
class Receipt:
    """A result may be reused only while all of this holds."""

    files: list[FileEntry] = field(default_factory=list)
    folders: list[FolderEntry] = field(default_factory=list)
    # The working directory, if a path was relative to it.
    directory: str | None = None
    # Each names a list of the modules that were loaded.
    modules: list[str] = field(default_factory=list)
    # How the script had seeded the global generators, if the call drew from its copies of them.
    seeds: list[str] | None = None
    # The call changed the copies of its globals, which only a call that is a task by itself may do.
    needs_own_task: bool = False

    def include(self, inner: "Receipt") -> None:
        """A call rests on all that the calls within it rest on. For a file that it touched, it knows best."""
        own = {entry.path for entry in self.files}
        self.files += [entry for entry in inner.files if entry.path not in own]
        self.folders += [entry for entry in inner.folders if entry not in self.folders]
        self.modules += [name for name in inner.modules if name not in self.modules]
        self.directory = self.directory or inner.directory

    def to_bytes(self) -> bytes:
        stored = {name: value for name, value in vars(self).items() if value}
        return _modules_alone(*self.modules) if stored.keys() == {"modules"} else json.dumps(stored).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> "Receipt":
        # Earlier releases named so what a call had reached through ``__file__``.
        stored = json.loads(content.replace(b'"//frozen/tree/', b'"/'))
        files = [FileEntry(path, Use(use), Stamp(*stamp)) for path, use, stamp in stored.pop("files", ())]
        folders = [FolderEntry(path, Cover(cover), *rest) for path, cover, *rest in stored.pop("folders", ())]
        return cls(files, folders, **stored)
