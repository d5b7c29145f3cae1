"""What the scheduler and the workers say to each other for ``autosave``, over Dask's own connections."""

from dataclasses import dataclass
from typing import Any

from dask_oarnight.transport.messages import Message

# In the scheduler's metadata: where the script has sent the workers.
WORKING_DIRECTORY = "oarnight-directory"


@dataclass
class DigestValues(Message, op="oarnight_digest"):
    """To a worker. The reply has, for each key, a digest of its scattered value, or None."""

    keys: list[Any]


@dataclass
class StoreValues(Message, op="oarnight_store"):
    """To a worker, at the clean stop. The reply has, for each key, where its value was stored, or None."""

    keys: list[Any]
    debts: list[float]


@dataclass
class Reserve(Message, op="oarnight_reserve"):
    """To the scheduler: make room for a value. The reply is a ``Grant``, or None."""

    worker: str
    size: int
    debt: float
    # The name and size of a shared file that the worker has done with.
    full: tuple[str, int] | None


@dataclass
class LoadFailed(Message, op="oarnight_load_failed"):
    """To the scheduler: when ``new_key`` is submitted, compute there the value that ``key`` could not load."""

    key: Any
    new_key: str
    error: str


@dataclass
class AskSurroundings(Message, op="oarnight_surroundings"):
    """To a worker. The reply is its ``Surroundings``, in JSON."""


@dataclass
class SetUpChanged(Message, op="oarnight_set_up_changed"):
    """To the scheduler, before the script learns that ``client.run`` or a plugin has run on this worker."""
