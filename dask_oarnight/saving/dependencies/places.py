"""Which files can matter to a result, and what to call them so that the next attempt finds them."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from dask_oarnight import observer
from dask_oarnight.freezing import code

_SOFTWARE = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/share/")
_SYSTEM = (*_SOFTWARE, "/etc/", "/var/cache/", "/var/lib/libuuid/", "/run/systemd/")
# Each node builds these for itself, so their dates differ where their content does not.
_BUILT_ON_THE_NODE = re.compile(r"/(locale|ssl|__pycache__)/|[.-]cache$")
_PYTHON = (code.STANDARD_LIBRARY, os.path.realpath(code.STANDARD_LIBRARY) + os.sep)
_SCRATCH = "//scratch"


@dataclass(frozen=True)
class Places:
    """The folders of one process of an attempt. None ends with a slash."""

    run: str
    # This attempt's frozen code, and the script's copy in it.
    code: str
    script: str
    checkpoint: str
    # The folder of saved results that the attempt uses.
    results: str
    package_table: str
    # The working directory, where staged files come home.
    home: str
    scratch: str
    # Tells, from its path under scratch, whether a file is to come home. None without ``stage_out``.
    is_staged_out: Callable[[str], bool] | None

    def is_ignored(self, path: str) -> bool:
        """The operating system, Python itself, and our own files and Dask's."""
        if path.startswith(self._own_folders):
            is_given = is_under(path, self.checkpoint) or is_under(path, f"{self.code}/tree")
            return not is_given or "/__pycache__" in path
        if "/__pycache__" in path or observer.NAME in path:
            return True
        is_systems = f"{path}/".startswith(_PYTHON) or (
            path.startswith(_SYSTEM) and not is_under(path, self.home)
        )
        return is_systems and not code.PACKAGE_FOLDER.search(f"{path}/")

    def is_system_software(self, path: str) -> bool:
        """Of the files that ``is_ignored``: a library or data, which an upgrade of the system may change."""
        if not path.startswith(_SOFTWARE) or path.startswith(_PYTHON) or _BUILT_ON_THE_NODE.search(path):
            return False
        return self.is_ignored(path)

    @cached_property
    def _own_folders(self) -> tuple[str, ...]:
        runs = os.path.dirname(self.run)
        return f"{runs}/", f"{os.path.realpath(runs)}/", f"{self.scratch}-dask", code.OWN_PACKAGE

    def live_name(self, path: str) -> str:
        """The booked copy stands for the live file."""
        return path.removeprefix(f"{self.code}/tree") or path

    def stored_name(self, path: str) -> str:
        """Scratch has another name on each node, and in each attempt."""
        return _SCRATCH + path[len(self.scratch) :] if is_under(path, self.scratch) else path

    def path_of(self, stored: str) -> str:
        return self.scratch + stored[len(_SCRATCH) :] if stored.startswith(_SCRATCH) else stored

    def is_directly_temporary(self, path: str) -> bool:
        return os.path.dirname(path) in (tempfile.gettempdir(), "/tmp", "/dev/shm")

    def is_temporary(self, path: str) -> bool:
        """Under the temporary folder, unless in the same branch of it as the working directory."""
        for folder in {tempfile.gettempdir(), "/tmp"}:
            if is_under(path, folder) and path != folder:
                branch = os.path.join(folder, PurePath(path).relative_to(folder).parts[0])
                return not (self.home == folder or is_under(self.home, branch) or is_under(self.run, branch))
        return False

    def staged_name(self, path: str) -> str | None:
        """Its path under scratch, if ``stage_out`` names it."""
        if not self.is_staged_out or not is_under(path, self.scratch):
            return None
        name = path[len(self.scratch) + 1 :]
        return name if self.is_staged_out(name) else None

    def shown(self, path: str) -> str:
        """As the user knows it."""
        return self.live_name(path).removeprefix(self.home + os.sep).removeprefix("//")


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)
