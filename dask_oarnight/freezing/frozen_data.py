"""The files and folders that ``freeze`` names. They are copied into the same tree as the code."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.selection import ENVIRONMENT_MARKS
from dask_oarnight.freezing.write_log import with_real_parent
from dask_oarnight.runs.paths import StatePaths

# Each version of the code has a copy, in a home that has a quota.
_MOST_BYTES, _MOST_FILES = 2 * 10**9, 50_000
_NEVER = (".git", "__pycache__")


@dataclass
class FrozenData:
    """Its fields are keys of the manifest. Paths are absolute."""

    # By each spelling of what was named: its path in the tree.
    names: dict[str, str] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    # With the size and date of each, once it is copied.
    files: dict[str, list[int] | None] = field(default_factory=dict)
    # Folders within those named that stay live.
    skipped: list[str] = field(default_factory=list)


def find(named: Iterable[str], state_directory: Path) -> FrozenData:
    """Raises ``BadInput`` for what cannot be frozen."""
    data, size = FrozenData(), 0
    for given in named:
        top = with_real_parent(given)
        spellings = (os.path.realpath(given), _on_users_machine(given, state_directory), given)
        data.names = dict.fromkeys(spellings, top) | data.names | {top: top}
        for path in _walk(top, data, os.path.realpath(state_directory)):
            data.files[path] = None
            size += os.path.getsize(path)
            if size > _MOST_BYTES or len(data.files) > _MOST_FILES:
                raise BadInput(
                    f"freeze: with {given}, it is over {_MOST_BYTES // 10**9} GB or {_MOST_FILES:,} files, which "
                    "would all be copied. Name less, and list large data in inputs."
                )
    return data


def _on_users_machine(path: str, state_directory: Path) -> str:
    """For a file that was brought to a site, the path by which the script knows it."""
    work = StatePaths(state_directory).work
    if not Path(path).is_relative_to(work):
        return path
    return os.sep + os.sep.join(Path(path).relative_to(work).parts[2:])


def _walk(path: str, data: FrozenData, leave_out: str, above: tuple[str, ...] = ()) -> Iterable[str]:
    """Yields the files, and adds the folders to ``data``. ``above`` holds the real folders that lead here."""
    is_file, is_folder = os.path.isfile(path), os.path.isdir(path)
    if not (is_file or is_folder):
        if above:
            return
        problem = "is neither a file nor a folder" if os.path.exists(path) else "does not exist"
        raise BadInput(f"freeze: {path} {problem}. Check its path.")
    if not os.access(path, os.R_OK):
        raise BadInput(f"freeze: {path} cannot be read. Check its permissions.")
    if is_file:
        yield path
        return
    real, names = os.path.realpath(path), sorted(os.listdir(path))
    is_tooling = os.path.basename(path) in _NEVER or not ENVIRONMENT_MARKS.isdisjoint(names)
    if real == leave_out or real in above or (above and is_tooling):
        data.skipped.append(path)
        return
    data.folders.append(path)
    for name in names:
        yield from _walk(os.path.join(path, name), data, leave_out, (*above, real))
