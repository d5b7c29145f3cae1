"""``autosave.json``: what ``autosave`` did in one attempt."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

from dask_oarnight import text

_NEXT_TO_NOTHING = 0.01
_MOST_NAMES, _MOST_CAUSES, _MOST_SHOWN = 50, 4, 8
DIFFERS = "its function or its arguments differ from the last attempt's"
FOLLOWS_MISS = "a task before it runs again"

# By the name of a task, then by cause: a number of tasks.
Causes = dict[str, dict[str, int]]


def _slot(causes: Causes, name: str, cause: str) -> tuple[dict[str, int], str]:
    """Where to count, in memory that does not grow with the run."""
    own = causes.setdefault(name if name in causes or len(causes) < _MOST_NAMES else "(other)", {})
    return own, cause if cause in own or len(own) < _MOST_CAUSES else "other causes"


@dataclass
class AutosaveSummary:
    """Its fields are the file's keys."""

    # False if it was not asked for, or has turned itself off.
    is_on: bool = False
    # Tasks whose value was stored, and finished tasks that were loaded or left out.
    saved: int = 0
    reused: int = 0
    # Task time: that which the reused tasks once took, and that of this attempt's.
    reused_seconds: float = 0.0
    computed_seconds: float = 0.0
    # The script has looked at what earlier attempts left, so it may be skipping work by itself.
    script_resumes: bool = False
    # In bytes.
    disk: int = 0
    peak_disk: int = 0
    not_saved: Causes = field(default_factory=dict)
    # Those that an earlier attempt had finished.
    not_reused: Causes = field(default_factory=dict)

    def count_not_saved(self, name: str, cause: str) -> None:
        own, cause = _slot(self.not_saved, name, cause)
        own[cause] = own.get(cause, 0) + 1

    def count_not_reused(self, name: str, cause: str) -> None:
        own, cause = _slot(self.not_reused, name, cause)
        own[cause] = own.get(cause, 0) + 1

    def set_not_reused(self, name: str, cause: str, number: int) -> None:
        own, cause = _slot(self.not_reused, name, cause)
        own[cause] = number

    @property
    def headline(self) -> str:
        share = self.reused_seconds / ((self.reused_seconds + self.computed_seconds) or 1)
        return f"{share:.0%} of the work reused, at most {text.size(self.peak_disk)} on disk"

    def misses(self) -> set[str]:
        """The causes for which it reused nothing to speak of. Empty if it did reuse, or if the script resumes."""
        if self.script_resumes or self.reused_seconds > _NEXT_TO_NOTHING * self.computed_seconds:
            return set()
        return {cause for own in self.not_reused.values() for cause in own if own[cause]} - {FOLLOWS_MISS}

    def explanations(self) -> Iterator[str]:
        """A line for each function, the commonest first. Those with the same causes share one."""
        for title, causes in (("Not saved", self.not_saved), ("Not reused", self.not_reused)):
            by_function: defaultdict[str, Counter[str]] = defaultdict(Counter)
            for name, own in causes.items():
                by_function[_function_of(name, causes)] += Counter(own)
            alike = defaultdict(list)
            for name, counts in sorted(by_function.items(), key=lambda item: -item[1].total()):
                if counts:
                    alike[frozenset(counts)].append(name)
            for names in islice(alike.values(), _MOST_SHOWN):
                listed = text.some_of((f"{name} ({by_function[name].total():,})" for name in names), 4)
                counts = sum((by_function[name] for name in names), Counter())
                why = [cause if len(counts) == 1 else f"{cause} ({n:,})" for cause, n in counts.most_common()]
                yield f"{title}: {listed}: {'; '.join(why)}."
            if len(alike) > _MOST_SHOWN:
                others = [name for names in islice(alike.values(), _MOST_SHOWN, None) for name in names]
                yield f"{title}, for other causes: {text.some_of(others)}."


def _function_of(name: str, names: Collection[str]) -> str:
    """Dask names a fused task after its steps, like "load-sum". It counts with a step that is also known alone."""
    return next((step for step in name.split("-") if step in names), name)
