"""Mistakes that can be found by day in the script, and in the user's modules that it imports."""

import ast
import json
import os
import re
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES

from dask_oarnight import text
from dask_oarnight.checks import import_lookup, source_facts
from dask_oarnight.checks.preflight import syntax_refusal
from dask_oarnight.checks.source_facts import Import
from dask_oarnight.freezing.program import Program, installed_packages
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, launcher

# In seconds of CPU.
_BUDGET = 1.5
_LOOKUP_TIMEOUT = 20
_MOST_MISTAKES = 10
_NESTED_BOOKING = (
    "book() fails inside a run. Book that stage now instead, to follow this one: after=RUN (--after RUN)."
)
_ONLY_OTHER_CLUSTERS = re.compile(rb"(?!.*OARNightCluster).*\wCluster\(", re.DOTALL)
_MAY_HOLD_ANY_NAME = re.compile(
    rb"import\s+\*|__getattr__|globals\(|vars\(|locals\(|exec\(|sys\.modules|__path__"
)


@dataclass(frozen=True)
class Findings:
    """Each mistake is a sentence that starts with its file and line."""

    mistakes: list[str]
    notes: list[str]
    # The place where the code scales the cluster, if it does.
    scaling: str | None = None


def check(program: Program, request: Request) -> Findings:
    if not program.is_python:
        return Findings([], [])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python's remarks on the user's code are for the night's log.
        return _Check(program, request).run()


class _Check:
    """Follows the imports from the script outwards, the unguarded ones first."""

    def __init__(self, program: Program, request: Request) -> None:
        self._program, self._request = program, request
        self._roots = program.import_roots()
        self._pending: dict[bool, deque[str]] = {False: deque([program.script]), True: deque()}
        self._seen: set[str] = set()
        # The modules that top-level statements lead to. Another interpreter may know a newer syntax.
        self._needed = set() if request.python else {program.script}
        self._top_lines: set[int] = set()
        self._mistakes: list[tuple[str, int, str]] = []
        # The imports of what is not the user's own, each with its file.
        self._outside: list[tuple[str, Import]] = []
        self._is_path_known = True
        self._scaling: str | None = None
        self._entries = cache(_entries)

    def run(self) -> Findings:
        began = time.thread_time()
        while any(self._pending.values()) and time.thread_time() - began < _BUDGET:
            is_guarded = not self._pending[False]
            path = self._pending[is_guarded].popleft()
            if path not in self._seen:
                self._seen.add(path)
                self._read(path, is_guarded)
        if self._is_path_known:
            self._mistakes += self._missing_modules()
        self._mistakes.sort(key=lambda mistake: (mistake[0] != self._program.script, mistake))
        mistakes = [f"{self._place(path, line)}: {words}" for path, line, words in self._mistakes]
        if len(mistakes) > _MOST_MISTAKES + 1:
            mistakes[_MOST_MISTAKES:] = [f"The code has {len(mistakes) - _MOST_MISTAKES} more such mistakes."]
        is_whole = self._seen.issuperset([*self._pending[False], *self._pending[True]])
        partly = f"Only the {len(self._seen):,} modules nearest to the script were checked for mistakes."
        return Findings(mistakes, [] if is_whole else [partly], self._scaling)

    def _place(self, path: str, line: int) -> str:
        if self._program.function and path == self._program.script:
            return f"{self._program.stem}(), or code that it uses"
        return f"{self._shown(path)}, line {line}"

    def _shown(self, path: str) -> str:
        return path.removeprefix(os.path.join(os.path.realpath(self._program.directory), ""))

    def _read(self, path: str, is_guarded: bool) -> None:
        try:
            source = files.read_bytes(path)
            tree = ast.parse(source, path)
            compile(tree, path, "exec", dont_inherit=True)
            for line, name in source_facts.undefined_names(tree, source):
                self._mistakes.append((path, line, f"undefined name {name!r}."))
            if path == self._program.script and b"book" in source:
                self._mistakes += [(path, line, _NESTED_BOOKING) for line in source_facts.bookings(tree)]
            # A module that builds another kind of cluster scales that one.
            is_about_ours = path == self._program.script or not _ONLY_OTHER_CLUSTERS.match(source)
            if not self._scaling and is_about_ours and (b".scale" in source or b".adapt" in source):
                self._scaling = next((self._place(path, n) for n in source_facts.scaling_lines(tree)), None)
            if b"sys.path" in source or b"addsitedir" in source:
                added = source_facts.added_folders(tree, path, self._program.directory)
                self._is_path_known &= added is not None
                self._roots = list(dict.fromkeys([*self._roots, *(added or ())]))
        except SyntaxError as error:
            if path in self._needed:
                raise syntax_refusal(path, error) from None
            self._mistakes.append((path, error.lineno or 1, f"{type(error).__name__}: {error.msg}."))
            return
        except Exception:  # Whatever keeps a file from being checked must not keep the run from being booked.
            return
        self._top_lines = {node.lineno for node in tree.body} if path in self._needed else set()
        for statement in source_facts.imports(tree.body, path == self._program.script, is_guarded):
            self._follow(path, statement)

    def _follow(self, path: str, statement: Import) -> None:
        parts = statement.module.split(".") if statement.module else []
        folders = self._roots
        if statement.level:
            folders = [os.path.normpath(os.path.join(path, *[os.pardir] * statement.level))]
        elif not self._find(folders, parts[0]):
            self._outside += [] if statement.is_guarded else [(path, statement)]
            return
        holder = os.path.join(folders[0], "__init__.py") if statement.level else None
        for position, part in enumerate(parts, 1):
            found = self._find(folders, part)
            if not found:
                # A folder with no __init__.py may only share its name with an installed package.
                if holder or statement.level:
                    name = "." * statement.level + ".".join(parts[:position])
                    self._lacks(path, statement, holder, part, f"no module named {name!r}.")
                elif not statement.is_guarded:
                    self._outside.append((path, statement))
                return
            holder, folders = found
            self._queue(holder, statement)
        for name in statement.names:
            if found := self._find(folders, name):
                self._queue(found[0], statement)
            elif holder and name != "*":
                self._lacks(path, statement, holder, name, f"{self._shown(holder)} has no {name!r}.")

    def _queue(self, path: str | None, statement: Import) -> None:
        if path and path.endswith(".py") and path not in self._seen:
            self._pending[statement.is_guarded].append(path)
            if statement.line in self._top_lines and not statement.is_guarded:
                self._needed.add(path)

    def _find(self, folders: list[str], name: str) -> tuple[str | None, list[str]] | None:
        """The module's file, if it has one, and the folders that hold its own modules."""
        bare = []
        for folder in folders:
            entries, start = self._entries(folder), os.path.join(folder, name)
            if name in entries and "__init__.py" in self._entries(start):
                return os.path.join(start, "__init__.py"), [start]
            for suffix in (".py", ".pyc", ".pyx", *EXTENSION_SUFFIXES):
                if name + suffix in entries:
                    return start + suffix, []
            if name in entries and os.path.isdir(start):
                bare.append(start)
        return (None, bare) if bare else None

    def _lacks(self, path: str, statement: Import, holder: str | None, name: str, words: str) -> None:
        """Report the name, unless the module that should hold it may make it as it runs."""
        if statement.is_guarded or (holder and not holder.endswith(".py")) or name.startswith("__"):
            return
        source = files.read_bytes(holder) if holder and os.access(holder, os.R_OK) else b""
        is_mentioned = holder != path and re.search(rf"\b{name}\b", source.decode(errors="replace"))
        if not is_mentioned and not _MAY_HOLD_ANY_NAME.search(source):
            self._mistakes.append((path, statement.line, words))

    def _missing_modules(self) -> Iterator[tuple[str, int, str]]:
        missing = self._ask_interpreter(sorted({statement.module for _, statement in self._outside}))
        for path, statement in self._outside:
            if name := missing.pop(statement.module, None):
                hint = (
                    "" if "." in name else text.suggestion(name, self._known_names() - {name}, likeness=0.8)
                )
                yield path, statement.line, f"the night's interpreter finds no module named {name!r}.{hint}"

    def _known_names(self) -> set[str]:
        packages = (name.replace("-", "_") for name in installed_packages(self._program.package_path))
        own = (entry.removesuffix(".py") for entry in self._entries(self._roots[0]))
        return {*sys.stdlib_module_names, *packages, *own}

    def _ask_interpreter(self, names: list[str]) -> dict[str, str | None]:
        """Nothing, if it does not run on this host."""
        if not names:
            return {}
        source = files.read_bytes(import_lookup.__file__).decode()
        command = [*launcher.python_command(self._request), *self._program.flags, "-c", source]
        path = self._roots if self._request.python else [*self._roots, *self._program.package_path]
        question = json.dumps({"path": path, "names": names}).encode()
        try:
            # Not in the user's folder, whose modules could stand in for those that the look-up itself imports.
            answer = subprocess.run(
                command, input=question, capture_output=True, timeout=_LOOKUP_TIMEOUT, cwd="/"
            )
            return dict(json.loads(answer.stdout.splitlines()[-1]))
        except (OSError, subprocess.SubprocessError, ValueError, TypeError, IndexError):
            return {}


def _entries(folder: str) -> frozenset[str]:
    try:
        return frozenset(os.listdir(folder))
    except OSError:
        return frozenset()
