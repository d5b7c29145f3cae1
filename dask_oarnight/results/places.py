"""Which files can matter to a result, and what to call them so that the next attempt finds them."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import PurePath

from dask_oarnight.freezing import code
from dask_oarnight.freezing.view import booked_code

_SYSTEM = tuple(f"/{name}/" for name in ("dev", "etc", "lib", "lib64", "proc", "sys", "usr/lib", "usr/share"))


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
    # The working directory, where staged files come home.
    home: str
    scratch: str
    # Tells, from its path under scratch, whether a file is to come home. None without ``stage_out``.
    is_staged_out: Callable[[str], bool] | None

    def can_matter(self, path: str) -> bool:
        """Installed packages and frozen modules are checked as the attempt starts, not call by call."""
        if is_under(path, self.run):
            return is_under(path, self.checkpoint) or (is_under(path, self.code) and not path.endswith(".py"))
        if is_under(path, self.scratch) or (path.endswith(".py") and booked_code(path)):
            return False
        is_system = path.startswith(_SYSTEM) and not is_under(path, self.home)
        return not (is_system or code.is_library_file(path) or "/__pycache__/" in path)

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
        return path.removeprefix(f"{self.code}/tree").removeprefix(self.home + os.sep)


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + os.sep)
