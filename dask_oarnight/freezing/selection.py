"""Which files of a project are code to freeze. The rest is data, and stays where it is."""

import heapq
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from dask_oarnight.freezing.write_log import with_real_parent

CODE = (".py", ".pyx", ".pxd", ".so", ".sh", ".R", ".jl")
CONFIG = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".env", ".json")
_PROJECT_MARKS = (".git", "pyproject.toml", "setup.py")
_CONFIG_FOLDER = re.compile(r"conf|cfg|param|setting", re.IGNORECASE)
_SETTINGS_FOLDER = re.compile(r"(conf|config|configuration|cfg|param|parameter|setting)s?", re.IGNORECASE)
_OUTPUT_FOLDER = re.compile(
    r"(^|/)(data|datasets?|results?|out|outputs?|logs?|runs|wandb)(/|$)", re.IGNORECASE
)
_NEVER = {"__pycache__", "node_modules", "site-packages"}
ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+([\w.]+)|import[ \t]+([\w., \t]+))", re.MULTILINE)

_LARGEST_CONFIG = 256 * 1024
_LARGEST_CODE = 64 * 1024**2
# More than this in one folder is a data set.
_MOST_CONFIGS, _MOST_ENTRIES = 100, 2000
# How far to look in folders that nothing seems to import: entries listed, and files copied.
_SEARCH_BUDGET = 20_000
_PROJECT_COPY_BUDGET, _LOOSE_COPY_BUDGET = 5000, 300


@dataclass
class Selection:
    """The files to freeze, and the folders that were left unsearched."""

    files: list[str] = field(default_factory=list)
    # Folders whose code is all in ``files``.
    directories: list[str] = field(default_factory=list)
    unsearched: list[str] = field(default_factory=list)


def project_root(directory: str) -> str | None:
    home = Path(os.path.realpath(Path.home()))
    for candidate in (Path(directory), *Path(directory).parents):
        if home.is_relative_to(candidate):
            break
        if any(os.path.exists(candidate / mark) for mark in _PROJECT_MARKS):
            return str(candidate)
    return None


def is_json_data(path: str) -> bool:
    """Whether neither its name nor its folder's calls it settings."""
    return path.endswith(".json") and not _CONFIG_FOLDER.search(path)


def settings_at_hand(directory: str, arguments: Iterable[str]) -> list[str]:
    """The config files of the working directory and of its config folders, and those that arguments name."""
    words = (part for word in arguments for part in (word, word.partition("=")[2]) if part.endswith(CONFIG))
    named = (with_real_parent(os.path.join(directory, os.path.expanduser(word))) for word in words)
    found = [path for path in named if _is_file_up_to(path, _LARGEST_CONFIG)]
    pending = [directory]
    while pending and len(found) < _LOOSE_COPY_BUDGET:
        folder = pending.pop()
        entries = [entry for entry in _list(folder, _MOST_ENTRIES) if entry.name[0] != "."]
        found += _configs([entry for entry in entries if entry.name.endswith(CONFIG)])
        inner = (entry for entry in entries if _is_directory(entry) and not entry.is_symlink())
        pending += [
            entry.path for entry in inner if folder != directory or _SETTINGS_FOLDER.fullmatch(entry.name)
        ]
    return found


def select(script: str, import_roots: Iterable[str], leave_out: str, is_in_project: bool = True) -> Selection:
    """Walk what can be imported in full, then the rest of each project while the budget lasts.

    Of a script that is not in the project, only the imports count.
    """
    roots = list(dict.fromkeys([os.path.dirname(script), *import_roots] if is_in_project else import_roots))
    projects = {project for root in roots if (project := project_root(root))}
    selection, seen = Selection(), {os.path.realpath(leave_out)}
    imported = _imported_names(script)
    entries_left, copies_left = _SEARCH_BUDGET, _PROJECT_COPY_BUDGET if projects else _LOOSE_COPY_BUDGET
    # Entries are (optional, depth, path, root): needed folders come first, then shallow ones.
    pending = sorted((False, 0, root, root) for root in {*roots, *projects})
    while pending:
        optional, depth, directory, root = heapq.heappop(pending)
        if directory in seen:
            continue
        seen.add(directory)
        if optional and min(entries_left, copies_left) <= 0:
            selection.unsearched.append(directory)
            continue
        entries = _list(directory, _MOST_ENTRIES + 1 if optional else None)
        entries_left -= len(entries) * optional
        is_environment = depth > 0 and any(entry.name in ENVIRONMENT_MARKS for entry in entries)
        if is_environment or (optional and len(entries) > _MOST_ENTRIES):
            continue
        chosen = _choose(entries, os.path.relpath(directory, root))
        if optional and len(chosen) > copies_left:
            selection.unsearched.append(directory)
            continue
        copies_left -= len(chosen) * optional
        if chosen or depth == 0:
            selection.files += chosen
            selection.directories.append(directory)
        subfolders = [e for e in entries if e.name[0] != "." and e.name not in _NEVER and _is_directory(e)]
        if not optional and subfolders:
            imported.update(*(_imported_names(path) for path in chosen[:200] if path.endswith(".py")))
        for entry in subfolders:
            needed = not optional and (entry.name in imported or os.path.exists(f"{entry.path}/__init__.py"))
            # A link is followed only to a package, and never back into the folder that holds it.
            if not entry.is_symlink() or (needed and not _loops(entry.path)):
                heapq.heappush(pending, (not needed, depth + 1, entry.path, root))
    if is_in_project and script not in selection.files:
        selection.files.append(script)
    return selection


def _loops(link: str) -> bool:
    target = os.path.realpath(link)
    return any(Path(os.path.realpath(parent)).is_relative_to(target) for parent in Path(link).parents)


def _list(directory: str, limit: int | None) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(directory) as entries:
            return list(islice(entries, limit))
    except OSError:
        return []


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def _choose(entries: list[os.DirEntry[str]], relative: str) -> list[str]:
    code = [e.path for e in entries if e.name.endswith(CODE) and _is_file_up_to(e.path, _LARGEST_CODE)]
    configs = [entry for entry in entries if entry.name.endswith(CONFIG)]
    # A download script does not make settings of the data beside it.
    if relative != "." and not any(path.endswith(".py") for path in code):
        if _OUTPUT_FOLDER.search(relative) and not _CONFIG_FOLDER.search(relative.partition("/")[0]):
            return code
        if not _CONFIG_FOLDER.search(relative):
            configs = [entry for entry in configs if not entry.name.endswith(".json")]
    return code + _configs(configs)


def _configs(entries: list[os.DirEntry[str]]) -> list[str]:
    if len(entries) > _MOST_CONFIGS:
        # Results are mostly JSON, and must not cost the config file beside them its place.
        entries = [entry for entry in entries if not is_json_data(entry.name)]
    paths = [entry.path for entry in entries] if len(entries) <= _MOST_CONFIGS else []
    return [path for path in paths if _is_file_up_to(path, _LARGEST_CONFIG)]


def _is_file_up_to(path: str, size: int) -> bool:
    return os.path.isfile(path) and os.access(path, os.R_OK) and os.path.getsize(path) <= size


def _imported_names(path: str) -> set[str]:
    """Every word of the file's import statements. A folder with no ``__init__.py`` may be one of them."""
    with open(path, "rb") as file:
        statements = _IMPORT.findall(file.read(64 * 1024))
    return {word.decode() for parts in statements for word in re.findall(rb"\w+", b" ".join(parts))}
