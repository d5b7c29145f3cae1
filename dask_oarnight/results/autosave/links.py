"""A hard link to each file that a task wrote, so that it outlives a script that wipes its output as it starts."""

import os
from contextlib import suppress
from pathlib import Path

from dask_oarnight.results import stamps
from dask_oarnight.results.autosave.records import digest_of
from dask_oarnight.results.places import Places
from dask_oarnight.results.receipt import FileEntry, Use


class Links:
    """A link takes no room while the file is in its place. It needs the file to be on the run's file system."""

    def __init__(self, directory: Path, places: Places) -> None:
        self._directory, self._places = directory / "links", places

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
        path = file.path
        os.makedirs(os.path.dirname(path) if file.stamp.is_file else path, exist_ok=True)
        if not os.path.lexists(path):
            os.link(self._link(file), path, follow_symlinks=False)
