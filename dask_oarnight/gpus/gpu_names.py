"""Which GPUs of this node are the job's, by the names that their driver takes."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from dask_oarnight.gpus import HIP_VARIABLES

_AMD_TOPOLOGY = Path("/sys/class/kfd/kfd/topology/nodes")


def nvidia_cards(listing: str) -> dict[str, list[str]]:
    """From ``nvidia-smi -L``: by each card's number, the names of its MIG slices."""
    cards: dict[str, list[str]] = {}
    slices: list[str] = []
    for line in listing.splitlines():
        if card := re.match(r"GPU (\d+):", line):
            slices = cards[card[1]] = []
        elif part := re.match(r"\s+MIG .*\(UUID: (MIG-[^)]+)\)", line):
            slices.append(part[1])
    return cards


def amd_card_count() -> int:
    """The kernel lists processors too, and refuses to describe a card that is hidden from the job."""
    count = 0
    for path in _AMD_TOPOLOGY.glob("*/properties"):
        with suppress(OSError):  # It is another job's.
            count += bool(re.search(r"^simd_count [1-9]", path.read_text(), re.MULTILINE))
    return count


def named_by(*variables: str) -> list[str]:
    """The cards in the first of them that names any. Slurm writes ``NoDevFiles`` when it knows none."""
    for variable in variables:
        words = [word.strip() for word in os.environ.get(variable, "").split(",")]
        names = [word for word in words if word.isdigit() or word.startswith(("GPU-", "MIG-"))]
        if names:
            return list(dict.fromkeys(names))
    return []


def nvidia_names(cards: dict[str, list[str]], numbers: Sequence[str], wanted: int) -> list[str]:
    """``numbers`` are the batch system's own. A card that is cut in slices computes only as those."""
    names = _ours(named_by("CUDA_VISIBLE_DEVICES") or numbers, len(cards), wanted)
    return [part for name in names for part in cards.get(name) or [name]][:wanted]


def amd_names(count: int, numbers: Sequence[str], wanted: int) -> list[str]:
    return _ours(named_by("ROCR_VISIBLE_DEVICES", *HIP_VARIABLES) or numbers, count, wanted)[:wanted]


def _ours(granted: Sequence[str], in_sight: int, wanted: int) -> list[str]:
    """Where other jobs' cards are hidden, the driver numbers ours from zero, whatever the batch system says."""
    if not granted:
        return [str(number) for number in range(wanted)]
    if 0 < in_sight <= len(granted) and all(name.isdigit() for name in granted):
        from_zero = [str(number) for number in range(len(granted))]
        return list(granted) if set(granted) == set(from_zero) else from_zero
    return list(granted)
