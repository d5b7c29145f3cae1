"""A GPU, and the variables that give a process some GPUs and no others."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from dask_oarnight.gpus.driver import NVIDIA

# How the agent tells a worker its cards, and the worker tells the scheduler of them.
_OWN_GPUS = "_OARNIGHT_GPUS"
USE_METRIC, RUINED_TOPIC = "oarnight-gpus", "oarnight-ruined-context"
CORES = "OARNIGHT_CORES"
THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# With AMD, these pick among the cards that ROCR_VISIBLE_DEVICES has left.
HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG slice of one."""

    # As the vendor's variable takes it: a number or a UUID.
    name: str
    vendor: str = NVIDIA
    # The card's, if the check has learnt it.
    uuid: str = ""
    is_exclusive: bool = False

    @property
    def is_slice(self) -> bool:
        return self.name.startswith("MIG-")

    @property
    def label(self) -> str:
        """For people. The first release of MIG put the slice's place after its card's UUID."""
        identity, slash, place = self.name.partition("/")
        return identity[:12] + slash + place


def variables(gpus: Sequence[Gpu]) -> dict[str, str]:
    """To add to this process's environment, for a child that is to see only these."""
    if not gpus:
        return {}
    names = ",".join(gpu.name for gpu in gpus)
    own = {_OWN_GPUS: json.dumps([asdict(gpu) for gpu in gpus])}
    if gpus[0].vendor == NVIDIA:
        order = os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        return own | {"CUDA_VISIBLE_DEVICES": names, "CUDA_DEVICE_ORDER": order}
    all_of_them = ",".join(map(str, range(len(gpus))))
    renumbered = {variable: all_of_them for variable in HIP_VARIABLES if variable in os.environ}
    return own | renumbered | {"ROCR_VISIBLE_DEVICES": names}


def own_gpus() -> list[Gpu]:
    """Those of this worker."""
    return [Gpu(**fields) for fields in json.loads(os.environ.get(_OWN_GPUS, "[]"))]
