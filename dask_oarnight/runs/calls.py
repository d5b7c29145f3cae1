"""What became of an attempt's checkpointed calls, and why a function's saved results were not reused.

Each process appends to a log of its own. A line is ``+`` for a result taken from an earlier attempt, or a
``Call`` in JSON. Only the first few calls of each function are written out.
"""

import json
import os
import struct
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from dask_oarnight import text
from dask_oarnight.runs import files

# In an index of saved results: the key, the offset and length of the record, and a checksum.
ENTRY = struct.Struct("<32sQQ16s")
_REUSE = b"+\n"
_SAMPLES, _MOST_FUNCTIONS, _MOST_COMPARED = 16, 100, 200

Fate = Literal["saved", "reused"]


@dataclass(frozen=True)
class Call:
    """One call of a checkpointed function."""

    function: str
    outcome: Fate
    # A digest of each argument and global, by label.
    digests: dict[str, str] = field(default_factory=dict)
    # Why a result saved under the same key could not be used.
    objection: str | None = None


class CallLog:
    """This process's log. A failure to write it costs only figures and explanations."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / f"{files.HOST}-{os.urandom(4).hex()}"
        self._descriptor: int | None = None
        self._written: Counter[tuple[str, Fate]] = Counter()
        self._reused: set[bytes] = set()

    @property
    def reused(self) -> int:
        return len(self._reused)

    def wants(self, function: str, outcome: Fate) -> bool:
        written = self._written[function, outcome]
        return written < _SAMPLES if written else len(self._written) < _MOST_FUNCTIONS

    def add(self, call: Call) -> None:
        self._written[call.function, call.outcome] += 1
        self._write(json.dumps(asdict(call)).encode() + b"\n")
        if self._written[call.function, call.outcome] == 1:
            self.flush()

    def count_reuse(self, key: bytes) -> None:
        if key not in self._reused:
            self._reused.add(key)
            self._write(_REUSE)

    def flush(self) -> None:
        """NFS sends a file's bytes to the server whenever a descriptor of it is closed."""
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(os.dup(self._descriptor))

    def _write(self, line: bytes) -> None:
        with suppress(OSError):
            if self._descriptor is None:
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
                self._descriptor = files.private_opener(str(self._path), flags)
            os.write(self._descriptor, line)


def _logs(directory: Path) -> Iterator[bytes]:
    for path in directory.glob("*"):
        with suppress(OSError):
            yield files.read_bytes(path)


def count_reused(directory: Path) -> int:
    return sum(log.count(_REUSE) for log in _logs(directory))


def count_saved(results: Path, attempt: int) -> int:
    saved = 0
    for index in results.glob(f"*/{attempt}-*.index"):
        with suppress(OSError):
            saved += index.stat().st_size // ENTRY.size
    return saved


def read_calls(directory: Path) -> dict[str, list[Call]]:
    """By function."""
    calls = defaultdict(list)
    for log in _logs(directory):
        for line in log.replace(_REUSE, b"").splitlines():
            with suppress(ValueError, TypeError):
                call = Call(**json.loads(line))
                calls[call.function].append(call)
    return dict(calls)


@dataclass(frozen=True)
class Miss:
    """A function of which an attempt reused nothing, although the attempt before had results."""

    function: str
    cause: str
    # A file may have changed just once. An argument or a global that differs will differ again.
    will_repeat: bool


def misses(before: dict[str, list[Call]], now: dict[str, list[Call]]) -> Iterator[Miss]:
    for function, calls in now.items():
        earlier = before.get(function, [])
        if not earlier or any(call.outcome == "reused" for call in calls):
            continue
        if objection := next((call.objection for call in calls if call.objection), None):
            was_refused = all(call.outcome == "saved" for call in earlier) and any(
                call.objection for call in earlier
            )
            yield Miss(function, objection, will_repeat=was_refused)
        elif labels := _fewest_differences(earlier, calls):
            verb = "differs" if len(labels) == 1 else "differ"
            yield Miss(function, f"{text.some_of(labels, 4)} {verb}", will_repeat=True)


def _fewest_differences(earlier: list[Call], calls: list[Call]) -> list[str]:
    """What tells apart the two calls that are most alike."""
    pairs = ((old.digests, new.digests) for old in earlier[:_MOST_COMPARED] for new in calls[:_MOST_COMPARED])
    differences = ([label for label in new | old if old.get(label) != new.get(label)] for old, new in pairs)
    labels = min(differences, key=len)
    # The function holds its closure and its defaults, which are more telling.
    if labels == ["function"]:
        return ["what the function holds"]
    return [label for label in labels if label != "function"]
