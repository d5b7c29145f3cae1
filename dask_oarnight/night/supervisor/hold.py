"""``hold_on_failure``: keeps the nodes after the script has failed, until new code comes or the time is up."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from dask_oarnight.night.common.plan import Plan
from dask_oarnight.night.supervisor.account import Account, Ending, logger
from dask_oarnight.runs import events
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.states import Status
from dask_oarnight.runs.update_log import UpdateLog

_PERIOD = 0.5


class Hold:
    """``notify`` sends the alerts that have been recorded."""

    def __init__(self, folder: RunFolder, number: int, account: Account, notify: Callable[[], None]) -> None:
        self._number, self._account, self._notify = number, account, notify
        self._log = UpdateLog(folder, number)
        # A Sacred queue takes no failed entry twice in one attempt.
        self._length = 0 if folder.record.campaign == "sacred" else folder.request.hold_on_failure or 0
        # While it lasts: why, and the version of the code that failed.
        self._failure: Ending | None = None
        self._version = 0

    @property
    def is_wanted(self) -> bool:
        return self._length > 0

    async def wait_for_fix(self, failure: Ending, plan: Plan, is_ending: Callable[[], bool]) -> bool:
        """Returns whether there is new code to run."""
        until = min(time.time() + self._length, plan.deadline)
        try:
            self._log.reopen()
        except OSError as error:
            self._account.note(
                f"The nodes were not held, since no update could be written: {error.strerror}."
            )
            return False
        self._failure, self._version = failure, plan.code_version
        logger.info("Holding the nodes. %s", failure.reason)
        reason, details = failure.reason or "", (failure.traceback or "")[-4000:] or None
        held = events.Held(
            attempt=self._number,
            code=self._version,
            until=until,
            reason=reason,
            exit_code=failure.exit_code,
            traceback=details,
        )
        self._account.record(held)
        self._account.record(
            events.Alert(attempt=self._number, topic="hold", text=f"{reason}\n{details or ''}".strip())
        )
        self._notify()
        while time.time() < until and not is_ending():
            await asyncio.sleep(_PERIOD)
            with suppress(OSError):  # The file server may answer next time.
                if await asyncio.to_thread(self._log.has_news):
                    break
        self._close()
        return self._failure is None

    def _close(self) -> None:
        with suppress(OSError):  # An update that comes later is left for the next attempt.
            if any(update.code > self._version for update in self._log.close()):
                self._failure = None

    def ending(self, verdict: Ending) -> Ending:
        """Whatever ends a hold, short of the user, the cause is the script's failure."""
        if self._failure:
            self._close()
        if not self._failure or verdict.status is Status.CANCELLED:
            return verdict
        if verdict is not self._failure:
            self._account.note(f"The hold came to an end: {verdict.reason}")
        return self._failure
