"""Grid'5000's OAR, through its REST API. Inside a job it is plain OAR, and never calls the API."""

import shutil
import subprocess
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from dask_oarnight.backends.base import Job, Submission, reading
from dask_oarnight.backends.grid5000 import translation
from dask_oarnight.backends.oar import OarBackend, parsing
from dask_oarnight.backends.oar.api import HttpError
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period, named_zone
from dask_oarnight.planning.slots import Availability

# After a POST with no answer: how often to look for its job, and how many times to post in all.
_LOOKUPS, _POSTS = 4, 2


def _job(record: dict[str, Any]) -> Job:
    with reading("Grid'5000's API", record):
        return translation.job(record)


class Grid5000Backend(OarBackend):
    """OAR through Grid'5000's REST API."""

    name = "grid5000"
    title = "Grid'5000"

    def __init__(self, state_directory: Path) -> None:
        self._state_directory = state_directory

    def platform(self) -> str:
        return "grid5000"

    def version(self) -> str:
        return "API"

    def identity(self) -> str:
        return f"Grid'5000 {self.site()}"

    @property
    def _jobs(self) -> str:
        return f"/sites/{self.site()}/jobs"

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        if not request.dry_run and not shutil.which("oarsh"):
            raise Refused(
                f"Grid'5000's nodes cannot see {self._state_directory}. Book from a frontend, or give the site "
                "an ssh host under jobqueue.oarnight.sites and run 'oarnight setup'."
            )
        if self.named_site not in (None, self.site()):
            raise Refused(
                f"{self.named_site} does not share this site's home. Give it an ssh host, and run 'oarnight setup'."
            )
        try:
            return self._hardware.settle(self._unreserved_if_night(request))
        except HttpError as error:
            if error.status == 404:
                raise Refused(f"Grid'5000 has no site {self.site()!r}. Name one with site=.") from None
            raise

    def check(self, request: Request) -> list[str]:
        translation.check(request)
        return super().check(request)

    def availability(self, request: Request, period: Period, excluded: Collection[str]) -> Availability:
        status = self._api.get(f"/sites/{self.site()}/status", disks="no", vlans="no", subnets="no")
        descriptions = {name: self._hardware.nodes(name) for name in self._hardware.candidates(request)}
        with reading("Grid'5000's API", status):
            return translation.availability(
                status, descriptions, request, excluded, self._api.user, self.leaving
            )

    def submit(self, submission: Submission) -> str:
        zone = named_zone("Europe/Paris")
        body = translation.job_request(submission, zone, time.time())
        for _ in range(_POSTS):
            try:
                accepted = self._api.request("POST", self._jobs, body)
                with reading("Grid'5000's API", accepted):
                    return str(accepted["uid"])
            except BackendDown as error:
                doubt = error
            if isinstance(doubt, HttpError) and doubt.oars_words:
                output = doubt.oars_words.partition("\nCmd:")[0]
                return parsing.accepted_job(subprocess.CompletedProcess([], 1, output, ""), zone)
            if isinstance(doubt, HttpError) and doubt.status < 500:
                raise Refused(str(doubt))
            if job_id := self._find(submission.name):
                return job_id
        raise doubt

    def _find(self, name: str) -> str | None:
        """The job that a POST with no answer created after all. A refused reservation leaves one in error."""
        for _ in range(_LOOKUPS):
            time.sleep(1)
            for record in self._own(name=name):
                undecided = "J=" not in record.get("message", "") and record.get("started_at")
                if record["state"] != "error" and not undecided:
                    return str(record["uid"])
        return None

    def _own(self, **filters: str) -> Iterator[dict[str, Any]]:
        """Newest first. The API's own filter on states misses some live ones."""
        return self._api.items(self._jobs, user=self._api.user, **filters)

    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        jobs, oldest = {}, min(map(int, job_ids))
        for job in map(_job, self._own()):
            jobs[job.id] = job
            if int(job.id) <= oldest:
                break
        return {job_id: jobs.get(job_id) or Job.unlisted(job_id) for job_id in job_ids}

    def own_jobs(self) -> list[Job]:
        return list(map(_job, self._own(state="waiting,hold,launching,running,suspended")))

    def visible_jobs(self) -> list[Job]:
        return self.own_jobs()

    def cancel(self, job_id: str) -> None:
        try:
            self._api.request("DELETE", f"{self._jobs}/{job_id}")
        except HttpError as error:
            if error.status != 404 and "already killed" not in str(error):
                raise

    def ask_to_stop(self, job_id: str) -> bool:
        # The API cannot signal a job.
        return bool(shutil.which("oardel")) and super().ask_to_stop(job_id)
