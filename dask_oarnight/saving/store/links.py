"""A hard link to each file that a task wrote, so that it outlives a script that wipes its output as it starts."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from dask_oarnight.saving.dependencies import stamps
from dask_oarnight.saving.dependencies.stored import FileEntry, Use
from dask_oarnight.saving.store.records import digest_of

# An earlier attempt's file that the script has wiped is given this long to be put back.
_GRACE = 600


class Links:
    """A link takes no room while the file is in its place. It needs the file to be on the run's file system."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory / "links"
        self._began = time.time_ns()
        # By name, when each link was first found to be alone.
        self._alone_since: dict[str, float] = {}

    def _link(self, file: FileEntry) -> str:
        # By content too, since a loop may write one path many times.
        return f"{self._directory}/{digest_of(file.path, file.stamp.digest or file.stamp.modified)}"

    def keep(self, file: FileEntry) -> None:
        if file.use is Use.WRITTEN and file.stamp.is_file:
            with suppress(OSError):  # If the file is wiped, its task runs again.
                self._directory.mkdir(mode=0o700, exist_ok=True)
                with suppress(FileNotFoundError):
                    os.unlink(self._link(file))
                os.link(file.path, self._link(file), follow_symlinks=False)

    def can_restore(self, file: FileEntry) -> bool:
        """Whether the file or folder is gone, and can be put back as it was."""
        if file.stamp == stamps.ABSENT or os.path.lexists(file.path):
            return False
        return not file.stamp.is_file or stamps.matches(self._link(file), file.stamp)

    def restore(self, file: FileEntry) -> None:
        """Raises ``OSError``, also if another task's file has taken its place."""
        path, link = file.path, self._link(file)
        os.makedirs(os.path.dirname(path) if file.stamp.is_file else path, exist_ok=True)
        if os.path.lexists(path):
            if not stamps.matches(path, file.stamp):
                raise FileExistsError(path)
        elif os.path.islink(link) or stamps.status(link).st_nlink == 1:
            os.link(link, path, follow_symlinks=False)
        else:
            # The user still has it under another name, where the next write to this path must not reach.
            draft = shutil.copy2(link, f"{link}.copy")
            os.rename(draft, path)

    def trim(self, room: int) -> int:
        """Drop the oldest links whose files are gone, until those left fit. Returns the room that they take."""
        alone = []
        with suppress(FileNotFoundError), os.scandir(self._directory) as entries:
            for entry in entries:
                with suppress(OSError):  # A task has just replaced it.
                    found = entry.stat(follow_symlinks=False)
                    alone += [(found.st_mtime_ns, entry.name, found.st_size)] if found.st_nlink == 1 else []
        now = time.monotonic()
        self._alone_since = {name: self._alone_since.get(name, now) for _, name, _ in alone}
        used = sum(size for *_, size in alone)
        # Those that wait to be put back are the user's own output, and take no new room.
        waiting = {
            name for date, name, _ in alone if date < self._began and now < self._alone_since[name] + _GRACE
        }
        used -= sum(size for _, name, size in alone if name in waiting)
        for _, name, size in sorted(alone):
            if used > room and name not in waiting:
                (self._directory / name).unlink(missing_ok=True)
                used -= size
        return used
