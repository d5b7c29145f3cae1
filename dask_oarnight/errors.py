"""The errors that we raise on purpose. Each message names the cause and the way out."""


class OARNightError(Exception):
    """Base of every error that dask-oarnight raises on purpose."""


class BadInput(OARNightError, ValueError):
    """What the user typed makes no sense, whatever the state of the cluster."""


class Refused(OARNightError):
    """The request is well formed, but the policy or the batch system will not have it."""


class NoRoom(Refused):
    """The nodes exist, but are not free in the window."""


class Elsewhere(Refused):
    """What was asked for is at another site."""

    def __init__(self, message: str, site: str) -> None:
        super().__init__(message)
        self.site = site


class BackendDown(OARNightError):
    """The batch system gave no usable answer."""


class DamagedRun(OARNightError):
    """A run folder cannot be read."""


class WaitTimeout(OARNightError, TimeoutError):
    """The run was still going when the caller's patience ended."""
