"""Keeps apart the starts of scripts that share a working directory. Many name their output by the clock."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from dask_oarnight.runs import claims
from dask_oarnight.runs.paths import StatePaths

# A script reads the clock once its imports are done. One that has not called its cluster gets this long.
LONGEST_START = 10
# More than a second, since the nodes' clocks differ a little.
_GAP = 1.5
_LIFETIME = 3 * LONGEST_START


@asynccontextmanager
async def turn(state_directory: Path, working_directory: str, give_up: float) -> AsyncIterator[None]:
    """No other run starts its script there until a moment after this block. ``give_up`` is on the loop's clock."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(working_directory))).hexdigest()[:16]
    place = StatePaths(state_directory).starts / digest
    async with AsyncExitStack() as held:
        with suppress(OSError):  # A full disk must not keep the script from starting.
            place.parent.mkdir(mode=0o700, exist_ok=True)
            while asyncio.get_running_loop().time() < give_up:
                with suppress(claims.Claimed):  # Another script is starting.
                    held.enter_context(claims.claim(place, patience=0, lifetime=_LIFETIME))
                    break
                await asyncio.sleep(0.2)
        yield
        await asyncio.sleep(_GAP)
