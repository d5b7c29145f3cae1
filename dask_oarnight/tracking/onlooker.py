"""Asks a batch system about runs' jobs, and keeps only the answers that count."""

import re
import time
from collections.abc import Sequence
from functools import cached_property

from dask_oarnight import backends
from dask_oarnight.backends.base import Backend, Job, hook_name, logger
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.runs.attempt import Attempt
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History

# Batch systems take a while to kill a job, and clocks differ.
_END_MARGIN = 600


def backend_of(folder: RunFolder) -> Backend:
    backend = backends.load(folder.record.backend, folder.state_directory)
    backend.named_site = folder.record.site
    return backend


def is_job_of(attempt: Attempt, job: Job) -> bool:
    """Our names hold the run's id, so no other job has one. A site may add to it."""
    name = job.name or ""
    if not attempt.job_name or name == hook_name(attempt.job_name):
        return False
    return bool(re.search(rf"{re.escape(attempt.job_name)}(?!\d)", name))


class Onlooker:
    """Clusters that share a home share its runs, and number their jobs alike."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    @cached_property
    def identity(self) -> str | None:
        try:
            return self.backend.identity()
        except BackendDown as error:
            logger.debug("%s", error)
            return None

    def is_own(self, history: History) -> bool:
        """Whether this cluster is known to have booked the run."""
        return bool(history.cluster) and history.cluster == self.identity

    def is_foreign(self, history: History) -> bool:
        """Whether another cluster is known to have booked the run."""
        return bool(history.cluster and self.identity) and not self.is_own(history)

    def refuse_foreign(self, folder: RunFolder, history: History) -> None:
        if self.is_foreign(history):
            raise Refused(
                f"Run {folder.id} was booked on {history.cluster}, from {folder.record.frontend}, and this is "
                f"{self.identity}. Run the command there."
            )

    def jobs(self, histories: Sequence[History]) -> list[Job]:
        """The current job of each, in one query."""
        job_ids = [str(history.current.job_id) for history in histories]
        answers = self.backend.query(set(job_ids)) if job_ids else {}
        return [self._weigh(history, answers[i]) for history, i in zip(histories, job_ids, strict=True)]

    def _weigh(self, history: History, answer: Job) -> Job:
        attempt = history.current
        if is_job_of(attempt, answer):
            return answer
        forgotten = Job.forgotten(answer.id, self.backend.title)
        if answer.phase == "ended" and self.is_own(history):
            # Under another name, the job and its ending are those of a number that was given out again.
            return forgotten if answer.name else answer
        is_over = time.time() > (attempt.latest_end or float("inf")) + _END_MARGIN
        is_unwanted = attempt.cancelled and not attempt.started
        if (is_over or is_unwanted) and not self.is_foreign(history):
            return forgotten
        return Job(answer.id, answer.name, "unknown")
