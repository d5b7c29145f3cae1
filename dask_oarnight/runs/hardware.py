"""``attempts/N/hardware/``: what each node of an attempt is made of."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import TypedDict

from dask_oarnight.runs import files
from dask_oarnight.runs.paths import RunPaths


class Hardware(TypedDict):
    """One node's. These are the file's keys, and those of ``status --json``."""

    cpu: str
    # In bytes, for the whole node.
    memory: int
    kernel: str
    # The model of each GPU that the run was given.
    gpus: list[str]


def note(run: RunPaths, attempt: int, node: str, gpus: Sequence[str] = ()) -> None:
    """On that node."""
    with suppress(OSError):  # The run goes on without.
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        found = Hardware(cpu=_cpu_model(), memory=memory, kernel=os.uname().release, gpus=list(gpus))
        run.hardware(attempt).mkdir(mode=0o700, exist_ok=True)
        files.publish_json(run.hardware(attempt) / f"{node}.json", found)


def _cpu_model() -> str:
    """ARM's kernel names none, so there it is the architecture."""
    with open("/proc/cpuinfo", errors="replace") as listing:
        first_core = "".join(takewhile(str.strip, listing))
    named = re.search(r"^(?:model name|cpu)\s*:(.+)", first_core, re.MULTILINE)
    return " ".join(named[1].split()) if named else os.uname().machine


def gpu_model(listing: str, name: str, vendor: str) -> str:
    """From ``nvidia-smi -L``, for a card's number or UUID, or a MIG slice's. Failing that, the vendor."""
    card = ""
    for line in listing.splitlines():
        if whole := re.match(r"GPU (\d+): (.*?)(?: \(UUID: (.*)\))?$", line):
            card = whole[2]
            if name == whole[1] or (whole[3] or "").startswith(name):
                return card
        elif (part := re.match(r"\s+(MIG \S+).*\(UUID: (.*)\)", line)) and name == part[2]:
            return f"{card} {part[1]}"
    return vendor.upper()


def read(run: RunPaths, attempt: int) -> dict[str, Hardware]:
    """By node. One that was never reached is missing."""
    stored = files.read_folder(f"{run}/attempts/{attempt}/hardware")
    return dict(sorted(stored))  # type: ignore[arg-type]
