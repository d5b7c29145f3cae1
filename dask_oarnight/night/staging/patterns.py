"""Which paths under scratch the patterns of ``stage_out`` name."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import product
from pathlib import PurePath


class Pattern:
    """One of ``stage_out``. A folder that it names comes whole, and a name such as ``run[1]`` also means itself."""

    def __init__(self, typed: str) -> None:
        import bracex
        from wcmatch import glob

        def matcher(paths: Iterable[Sequence[str]]) -> Callable[[PurePath], bool]:
            patterns = ["/".join(levels) for levels in paths]
            return glob.compile(patterns, flags=glob.GLOBSTAR | glob.DOTGLOB, limit=0).match

        spellings = map(_levels, {typed, *bracex.expand(typed, limit=0)})
        wanted = {
            path for levels in spellings for path in product(*({one, glob.escape(one)} for one in levels))
        }
        ways = {levels[:depth] for levels in wanted for depth in range(1, len(levels) + 1)}
        self.names = matcher([*wanted, *((*levels, "**") for levels in wanted)])
        self.passes = matcher(ways)
        self.spells_out = matcher(way for way in ways if "**" not in way)


compiled = cache(Pattern)


def _levels(pattern: str) -> list[str]:
    levels: list[str] = []
    for part in PurePath(pattern).parts:
        # "**.csv" is a common slip for "**/*.csv".
        levels += ["**", part[1:]] if part.startswith("**") and part != "**" else [part]
    if levels and (pattern.endswith("/") or levels[-1] == "**"):
        levels.append("*")
    return levels


def is_named(relative_path: str | os.PathLike[str], patterns: Iterable[str]) -> bool:
    """Whether ``stage_out=patterns`` would bring home a file at that path under scratch."""
    return any(compiled(typed).names(PurePath(relative_path)) for typed in patterns)


def unmatched_notes(unmatched_by_node: Sequence[Sequence[str]]) -> list[str]:
    """A pattern is worth a warning only if no node had a file for it."""
    return [
        f"stage_out: {pattern!r} matched no new file in any node's scratch. "
        "Patterns start at current_run().scratch_directory; '**/' reaches into its folders."
        for pattern in (unmatched_by_node[0] if unmatched_by_node else ())
        if all(pattern in unmatched for unmatched in unmatched_by_node)
    ]
