"""Measures a worker's NVIDIA cards with nvidia-ml-py, for its heartbeats to carry."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

from distributed import Worker

from dask_oarnight.gpus import USE_METRIC, Gpu
from dask_oarnight.gpus.driver import NVIDIA

_PERIOD = 1
# A card's shares of time at work, and of memory in use. A MIG slice does not tell the first.
Reading = tuple[float | None, float]


def install(worker: Worker, gpus: Sequence[Gpu]) -> None:
    if gpus[0].vendor != NVIDIA or not find_spec("pynvml"):
        return
    latest: dict[str, Reading] = {}

    def keep_reading() -> None:
        nonlocal latest
        while True:
            latest = read(gpus)
            time.sleep(_PERIOD)

    # In a thread, since a failing card can make a question hang.
    threading.Thread(target=keep_reading, name="oarnight-gpus", daemon=True).start()
    worker.metrics[USE_METRIC] = lambda _: latest


def read(gpus: Sequence[Gpu]) -> dict[str, Reading]:
    """By label, for those that answer."""
    readings = {}
    for gpu in gpus:
        with suppress(Exception):  # The figures are not worth failing for.
            readings[gpu.label] = _read_one(gpu)
    return readings


def _read_one(gpu: Gpu) -> Reading:
    import pynvml

    pynvml.nvmlInit()
    # NVML's numbers need not be CUDA's, so a number is the last resort.
    identity = gpu.name if gpu.is_slice else gpu.uuid or gpu.name
    if identity.isdigit():
        handle = pynvml.nvmlDeviceGetHandleByIndex(int(identity))
    else:
        handle = pynvml.nvmlDeviceGetHandleByUUID(identity)
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    try:
        use = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
    except pynvml.NVMLError:
        use = None
    return use, memory.used / memory.total
