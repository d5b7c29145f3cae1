"""Dask's own settings, and the arguments passed on to it: what a run cannot honour is said by day."""

import re
from collections.abc import Mapping

from dask_oarnight.errors import BadInput
from dask_oarnight.options.request import Request

_SCHEDULER_OPTIONS = {
    "idle_timeout": "distributed.scheduler.idle-timeout",
    "contact_address": "distributed.scheduler.contact-address",
}
# Sites set these for everyone, so they are no reason to refuse a booking.
_SET_ASIDE = {
    "distributed.scheduler.idle-timeout": "the scheduler lives as long as the script",
    "distributed.scheduler.contact-address": "the scheduler runs on a booked node, and gives its own address",
    "distributed.worker.http.routes": "workers serve no HTTP, which TLS would not cover",
    "distributed.comm.tls.ca-file": "the run has its own certificate. To use yours, pass security=Security()",
}


def check(request: Request, settings: Mapping[str, object]) -> list[str]:
    """What the user should know of their ``distributed.*`` settings and ``scheduler_options``."""
    chosen = {key.replace("_", "-") for key, value in settings.items() if value}
    if "distributed.comm.require-encryption" in chosen and not (request.security and request.encryption):
        option = "encryption" if request.security else "security"
        raise BadInput(f"distributed.comm.require-encryption is set. Unset it, or leave {option}=False out.")
    if request.security is not True:
        chosen.discard("distributed.comm.tls.ca-file")
    notes = [f"{key} does not apply: {why}." for key, why in _SET_ASIDE.items() if key in chosen]
    replaces_preloads = re.search(r"--preload([\s=]|$)", " ".join(request.worker_extra_args))
    if replaces_preloads and "distributed.worker.preload" in chosen:
        notes.append("--preload in worker_extra_args replaces distributed.worker.preload, as in stock Dask.")
    for option, key in _SCHEDULER_OPTIONS.items():
        if (request.scheduler_options or {}).get(option):
            notes.append(f"scheduler_options: {option} does not apply: {_SET_ASIDE[key]}.")
    return notes
