"""The user's program: how it was started, and what its interpreter had installed."""

import hashlib
import json
import os
import re
import shutil
import site
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dask_oarnight.errors import BadInput
from dask_oarnight.freezing.executables import is_installed, is_python, named_programs, script_text
from dask_oarnight.freezing.selection import Selection, select, settings_at_hand
from dask_oarnight.runs import typed_json
from dask_oarnight.runs.paths import CallPaths

_OWN_ROOT = os.path.realpath(Path(__file__).parents[2])
_USE_BOOK = "Call OARNightCluster.book(function, ...), or book('script.py', ...), which returns a Run."
# Commands, metadata and bytecode, which depend on the installer and on the place.
_INSTALLERS_FILE = re.compile(rb"\.\./|[^/]*\.dist-info/|[^,]*\.pyc,")
# A script may change directory before it builds its cluster, and will again at night.
_DIRECTORY_AT_IMPORT = os.getcwd()


@dataclass(frozen=True)
class Function:
    """What is known of a booked function without loading its pickles."""

    name: str
    # Its name in ``__main__``, if it is defined at the top level of the notebook or the script.
    definition: str | None
    # The script that booked it. None for a notebook or a prompt.
    origin: str | None
    # What its arguments take from there, and from modules.
    argument_definitions: list[str]
    argument_modules: list[str]
    # The only ``PYTHON`` that can load the pickles, if they hold bytecode.
    python: str | None
    # Whether they hold code of the user's, which freezing the files again does not change.
    is_copied: bool = False
    # What the receipt says of its modules' variables.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Program:
    """The user's script or function, and how it is started."""

    # For a function, its outline.
    script: str
    # Set for ``python -m``.
    module: str | None
    argv: list[str]
    flags: list[str]
    directory: str
    # The entries of ``sys.path`` that hold the user's code, and those that hold installed packages.
    code_path: list[str]
    package_path: list[str]
    function: Function | None = None
    # Otherwise it is a shell script or an executable.
    is_python: bool = True

    @property
    def call(self) -> CallPaths:
        """A function's files."""
        return CallPaths(Path(self.script).parent)

    @property
    def stem(self) -> str:
        if self.function:
            return self.function.name
        return self.module.rpartition(".")[2] if self.module else Path(self.script).stem

    def import_roots(self) -> list[str]:
        """The folders that hold the user's code, projects installed in editable mode included."""
        return list(dict.fromkeys([*self.code_path, *_editable_folders(self.package_path)]))

    def select(self, import_roots: Iterable[str], leave_out: Path) -> Selection:
        """The files of the project that would be frozen today."""
        is_in_project = not self.function and (self.is_python or not is_installed(self.script))
        found = select(self.script, import_roots, str(leave_out), is_in_project)
        at_hand = settings_at_hand(os.path.realpath(self.directory), self.argv[1:])
        if not self.is_python:
            lines = [" ".join(self.argv[1:]), script_text(self.script) if is_in_project else ""]
            at_hand += map(os.path.realpath, named_programs(lines, self.directory))
        return replace(found, files=list(dict.fromkeys([*found.files, *at_hand])))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Program":
        return typed_json.load(cls, stored)

    @classmethod
    def of_function(cls, outline: str, function: Function, roots: Sequence[str]) -> "Program":
        """``roots`` are the folders that its modules came from, which ``sys.path`` may no longer have."""
        searched = [os.path.realpath(entry or ".") for entry in sys.path]
        # A command such as ipython puts its own folder first.
        searched = [path for path in searched if path != os.path.realpath(sysconfig.get_path("scripts"))]
        (here, *others), packages = _split_path([os.getcwd(), *searched])
        known = [path for path in searched if path in (here, *others)]
        code = [*(root for root in roots if root not in known), *known] or [here]
        code_path = list(dict.fromkeys(code))
        return cls(outline, None, [function.name], [], os.getcwd(), code_path, packages, function)

    @classmethod
    def of_script(cls, script: str | os.PathLike[str], args: Iterable[object] = ()) -> "Program":
        if isinstance(args, str):
            raise BadInput(f"args must be a list of arguments, like {args.split()!r}, not one string.")
        typed = os.path.expanduser(script)
        path = os.path.realpath(typed if os.path.lexists(typed) else shutil.which(typed) or typed)
        argv = [os.fspath(script), *map(str, args)]
        # A command such as torchrun is written in Python, but is not the user's script.
        runs_in_python = is_python(path) and (os.path.lexists(typed) or not shutil.which(typed))
        home = os.getcwd() if not runs_in_python and is_installed(path) else os.path.dirname(path)
        search = [home, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        code_path, package_path = _split_path([entry for entry in search if entry])
        return cls(path, None, argv, [], os.getcwd(), code_path, package_path, is_python=runs_in_python)

    @classmethod
    def running(cls) -> "Program":
        main = sys.modules["__main__"]
        file = getattr(main, "__file__", "")
        shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
        flags, module, argv = _split_command_line(sys.orig_argv[1:])
        if shell or hasattr(sys, "ps1") or not argv or not os.path.isfile(file):
            raise BadInput(f"A notebook or a prompt cannot be run again at night. {_USE_BOOK}")
        directory = _DIRECTORY_AT_IMPORT
        spec = getattr(main, "__spec__", None)
        if spec and spec.name.partition(".")[0] in ("pdb", "cProfile", "pytest", "unittest"):
            raise BadInput(f"This process is {spec.name}, not a script that can run at night. {_USE_BOOK}")
        if not module and not os.path.isabs(argv[0]) and file.endswith(os.sep + argv[0]):
            directory = file[: -len(argv[0]) - 1] or os.sep
        script = os.path.realpath(file)
        search = [os.path.join(directory, entry) for entry in sys.path]
        first = directory if module else os.path.dirname(script)
        return cls(script, module, argv, flags, directory, *_split_path([first, *search]))

    @classmethod
    def for_preview(cls) -> "Program":
        """A dry run works from a notebook too."""
        try:
            return cls.running()
        except BadInput:
            return replace(cls.of_script(os.devnull), argv=["SCRIPT"], module="script")


def _split_command_line(words: list[str]) -> tuple[list[str], str | None, list[str]]:
    """The interpreter's flags, the module after ``-m``, and the program's own words."""
    flags: list[str] = []
    while words and words[0].startswith("-"):
        word, *words = words
        if word == "--":
            break
        if word.startswith("--"):
            continue
        for position, letter in enumerate(word[1:], 2):
            if letter in "mcWX":
                value, *words = [word[position:], *words] if word[position:] else words
                if letter in "mc":
                    return (flags, value, [value, *words]) if letter == "m" else (flags, None, [])
                flags += [f"-{letter}", value]
                break
            if letter != "i":
                flags.append(f"-{letter}")
    return flags, None, words


def _split_path(entries: Sequence[str]) -> tuple[list[str], list[str]]:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    installed = tuple(os.path.realpath(path) + os.sep for path in libraries)

    def holds_packages(path: str) -> bool:
        return (path + os.sep).startswith(installed) or path.endswith(("site-packages", "dist-packages"))

    first, *others = (os.path.realpath(entry or ".") for entry in entries)
    code = [path for path in others if path != _OWN_ROOT and os.path.isdir(path) and not holds_packages(path)]
    packages = [path for path in map(os.path.realpath, sys.path) if holds_packages(path)]
    return list(dict.fromkeys([first, *code])), list(dict.fromkeys(packages))


def _distributions(package_path: Iterable[str]) -> Iterable[tuple[str, str, Path]]:
    # Folder names give the versions in a millisecond; parsing each METADATA takes a hundred.
    for directory in package_path:
        for entry in sorted(os.listdir(directory)) if os.path.isdir(directory) else ():
            stem, suffix = os.path.splitext(entry)
            if suffix in (".dist-info", ".egg-info"):
                name, _, version = stem.partition("-")
                yield name.lower().replace("_", "-"), version.partition("-py")[0], Path(directory, entry)


def installed_packages(package_path: Sequence[str]) -> dict[str, str]:
    return {name: version for name, version, _ in _distributions(reversed(package_path))}


def installed_records(package_path: Sequence[str]) -> dict[str, Path]:
    """For each package, the list of its files with their hashes."""
    return {name: info / "RECORD" for name, _, info in _distributions(reversed(package_path))}


def installed_content(record: Path) -> str:
    """A digest that is the same after the same build is installed again, by any installer."""
    try:
        lines = record.read_bytes().splitlines()
    except OSError:
        return ""
    own = sorted(line for line in lines if b",sha" in line and not _INSTALLERS_FILE.match(line))
    return hashlib.sha256(b"\n".join(own)).hexdigest()


def _editable_folders(package_path: Sequence[str]) -> Iterable[str]:
    """The folders from which the modules of projects installed in editable mode load."""
    from importlib.util import find_spec
    from urllib.parse import unquote, urlparse

    for name, _, info in _distributions(package_path):
        try:
            origin = json.loads((info / "direct_url.json").read_bytes())
        except (OSError, ValueError):
            continue
        if name == "dask-oarnight" or not origin.get("dir_info", {}).get("editable"):
            continue
        root = os.path.realpath(unquote(urlparse(origin["url"]).path))
        places = [os.path.realpath(entry) for entry in sys.path if entry]
        # Some build tools install an import hook rather than an entry of sys.path.
        listing = info / "top_level.txt"
        for module in listing.read_text().split() if listing.exists() else [name.replace("-", "_")]:
            if module.isidentifier() and module != "__main__" and (spec := find_spec(module)):
                found = spec.submodule_search_locations or [spec.origin or ""]
                places += [os.path.dirname(os.path.realpath(path)) for path in found]
        yield from (path for path in places if Path(path).is_relative_to(root) and path not in package_path)
