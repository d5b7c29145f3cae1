"""Puts the run's own preloads before the user's, each of which keeps its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import dask.config


@dataclass(frozen=True)
class Preloads:
    """Modules, files or source texts, and the arguments of each."""

    names: list[str]
    arguments: list[list[str]]

    @classmethod
    def configured(cls, role: str) -> "Preloads":
        """Dask takes one preload or several, and one list of arguments for all or one for each."""
        given = dask.config.get(f"distributed.{role}.preload") or []
        names = [given] if isinstance(given, str) else list(given)
        arguments = dask.config.get(f"distributed.{role}.preload-argv") or []
        if not arguments or not isinstance(arguments[0], list | tuple):
            arguments = [arguments] * len(names)
        return cls(names, [list(map(str, each)) for each in arguments])

    def after(self, ours: Sequence[str]) -> "Preloads":
        return Preloads([*ours, *self.names], [*([] for _ in ours), *self.arguments])

    def flags(self, flag: str, directory: str) -> list[str]:
        """For a command line, which others can read: source texts go through files."""
        words = []
        for position, name in enumerate(self.names):
            if " " in name and not name.endswith(".py"):
                file = Path(directory, f"oarnight_{flag.strip('-').replace('-', '_')}_{position}.py")
                if not file.exists():
                    file.write_text(name)
                name = str(file)
            words += [flag, name]
        return words
