"""Sweeps of shell commands and Sacred queues: driver scripts that are booked like any other.

A stored run's script imports ``work`` from here and calls it. That is part of the stored format.
"""


def work(kind: str) -> None:
    """Drive the campaign of the current run."""
    if kind == "sweep":
        from dask_oarnight.campaigns.sweep import drive
    elif kind == "sacred":
        from dask_oarnight.campaigns.sacred_night import drive
    else:
        raise SystemExit(f"Unknown campaign {kind!r}. Was this run booked with a newer dask-oarnight?")
    drive()
