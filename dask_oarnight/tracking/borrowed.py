"""Follows an attempt in a job that the user holds, which may well outlive it."""

from dataclasses import replace

from dask_oarnight.backends.base import Job, logger
from dask_oarnight.errors import BackendDown
from dask_oarnight.runs import claims, files
from dask_oarnight.runs.states import Status
from dask_oarnight.tracking.onlooker import Onlooker
from dask_oarnight.tracking.state import RunState


def as_a_job(onlooker: Onlooker, state: RunState) -> Job:
    """The attempt, as if it were a job of its own."""
    folder, attempt = state.folder, state.history.current
    job_id = str(attempt.job_id)
    if ended := _end_of_job(onlooker, state):
        if ended.status is Status.FAILED:
            # The status is that of the user's own command.
            return replace(
                ended, status=Status.INTERRUPTED, reason=f"Job {job_id} ended while the run used it."
            )
        return ended
    presence = folder.presence(attempt.number)
    for directory in (presence.parent, presence):
        files.see_new_files(directory)
    if claims.is_given_up(presence, since=attempt.booked.time if attempt.booked else 0):
        return Job(job_id, None, "ended", reason=f"The run's processes in job {job_id} were killed.")
    return Job(job_id, None, "running")


def _end_of_job(onlooker: Onlooker, state: RunState) -> Job | None:
    attempt = state.history.current
    try:
        answer = onlooker.backend.query([str(attempt.job_id)])[str(attempt.job_id)]
    except BackendDown as error:
        logger.debug("%s", error)  # OAR's nodes cannot ask.
        return None
    if answer.phase != "ended":
        return None
    # A run that was started on such a node knows no cluster.
    is_timely = not state.history.cluster and (answer.end or 0) >= (attempt.start or 0)
    return answer if is_timely or onlooker.is_own(state.history) else None
