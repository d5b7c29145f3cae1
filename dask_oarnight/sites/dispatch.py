"""Takes a request to the site that can start it first."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from dask_oarnight import backends, text
from dask_oarnight.booking import chains, creation
from dask_oarnight.booking.creation import Campaign
from dask_oarnight.booking.submission import LocalSubmission, Preview, open_finder, refuse_inside_a_run
from dask_oarnight.booking.window_finder import Outlook
from dask_oarnight.checks import preflight
from dask_oarnight.errors import BackendDown, BadInput, Elsewhere, OARNightError, Refused
from dask_oarnight.freezing import commits
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import signature
from dask_oarnight.options import config
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import RunPaths, StatePaths
from dask_oarnight.sites import directory, mirror, shipment
from dask_oarnight.sites.protocol import Booking, Order
from dask_oarnight.sites.ssh import Frontend
from dask_oarnight.tracking.state import RunState


def candidates(request: Request) -> list[str]:
    """The sites to ask. An empty list means this machine, under no name."""
    configured = list(config.site_sections())
    if backends.stays_here(request.backend):
        return []
    if request.site == ("any",):
        if not configured:
            raise BadInput("site='any' needs sites under jobqueue.oarnight.sites in Dask's configuration.")
        return configured
    if (
        not request.site
        and configured
        and (request.cluster or request.nodes.by_cluster)
        and not _has_batch_system()
    ):
        return configured  # Only the site that has the cluster will answer.
    for site in request.site:
        if (
            site not in configured
            and not backends.knows_sites(request.backend)
            and site != _own_name(request)
        ):
            raise directory.unknown(site)
    return list(request.site)


def _has_batch_system() -> bool:
    try:
        return bool(backends.detect("auto"))
    except OARNightError:
        return False


def _own_name(request: Request) -> str | None:
    return backends.load(backends.detect(request.backend), Path()).site() if _has_batch_system() else None


def outlooks(
    requests: dict[str, Request], asked: int, at: str | None = None
) -> tuple[list[Outlook], list[str]]:
    """Each site's best window, earliest first; and why the others have none."""

    def ask(site: str) -> Outlook | OARNightError:
        try:
            if frontend := directory.frontend(site):
                return cast(
                    Outlook, frontend.ask("plan", request=requests[site].to_json(), asked=asked, at=at)
                )
            finder, notes = open_finder(requests[site], required=True)
            return finder.outlook(asked, at, notes)
        except OARNightError as error:
            return error

    with ThreadPoolExecutor(len(requests)) as pool:
        answers = dict(zip(requests, pool.map(ask, requests), strict=True))
    errors = {site: answer for site, answer in answers.items() if isinstance(answer, OARNightError)}
    if len(errors) == len(answers) and all(isinstance(error, BadInput) for error in errors.values()):
        raise next(iter(errors.values()))
    found = [answer for answer in answers.values() if not isinstance(answer, OARNightError)]
    soon = time.time() + 60

    def merit(outlook: Outlook) -> tuple[float, int]:
        # Sites that can all start at once answer a few seconds apart.
        return max(datetime.fromisoformat(str(outlook["start"])).timestamp(), soon), -outlook["nodes"]

    return sorted(found, key=merit), [f"{site} was skipped: {error}" for site, error in errors.items()]


def nowhere(skipped: Iterable[str]) -> Refused:
    return Refused("\n  ".join(["No site can take this run.", *skipped]))


def _beside_predecessors(resolved: config.Resolved) -> config.Resolved:
    """A run goes to the site of those that it follows, and names them by id: labels may differ there."""
    request = resolved.request
    runs = chains.named_runs(Path(request.state_directory or ""), request.after)
    if not runs:
        return resolved
    places = {run.record.remote.frontend.site if run.record.remote else None for run in runs}
    site = next(iter(places))
    asked = candidates(request) if request.site else []
    is_asked = site in asked if site else not all(map(directory.frontend, asked))
    if len(places) > 1 or (asked and not is_asked):
        where = ", ".join(f"run {run.id} is at {run.record.site}" for run in runs)
        raise BadInput(
            f"after: a run follows only runs of its own site, and {where}. Book them all in one place."
        )
    sites = (site,) if site else tuple(name for name in asked if not directory.frontend(name))
    return replace(resolved, request=replace(request, after=tuple(run.id for run in runs), site=sites))


def apply(
    resolved: config.Resolved, program: Program, is_running: bool = False, campaign: Campaign | None = None
) -> "LocalSubmission | RemoteSubmission":
    """What books the request, here or elsewhere."""
    resolved = _beside_predecessors(resolved)
    sites = candidates(resolved.request)
    if resolved.request.job and len(sites) > 1:
        raise BadInput("job: each site numbers its own jobs. Name one with site.")
    if len(sites) > 1 or any(map(directory.frontend, sites)):
        return RemoteSubmission(resolved, program, is_running, campaign, sites)
    try:
        return LocalSubmission(
            resolved.at_site(sites[0]) if sites else resolved, program, is_running, campaign
        )
    except Elsewhere as error:
        if sites or not directory.frontend(error.site):
            raise
        return RemoteSubmission(resolved, program, is_running, campaign, [error.site])


class RemoteSubmission:
    """A request that is put to one or more sites."""

    def __init__(
        self,
        resolved: config.Resolved,
        program: Program,
        is_running: bool,
        campaign: Campaign | None,
        sites: list[str],
    ) -> None:
        refuse_inside_a_run()
        if not resolved.request.snapshot and not campaign:
            raise BadInput("Another site can only run a copy of the code. Leave snapshot=False out.")
        self.request = resolved.request
        self.notes: list[str] = []
        self._program, self._is_running, self._campaign = program, is_running, campaign
        self._resolved = {site: resolved.at_site(site) for site in sites}
        self.run_id, self._asked, self._receipt = creation.new_id(), int(time.time()), ""
        self._state = Path(self.request.state_directory or "")
        preflight.parse_script(program.script)

    def _ranked(self) -> list[str]:
        if len(self._resolved) == 1:
            return list(self._resolved)
        found, skipped = outlooks({site: each.request for site, each in self._resolved.items()}, self._asked)
        if not found:
            raise nowhere(skipped)
        self.notes += skipped
        return [outlook["site"] for outlook in found]

    def _here(self, site: str) -> LocalSubmission:
        # A real booking needs an id of its own: this one names the draft for the other sites.
        run_id = self.run_id if self.request.dry_run else None
        return LocalSubmission(self._resolved[site], self._program, self._is_running, self._campaign, run_id)

    def _order(self, draft: RunPaths) -> None:
        """Pack the code and the declared data, and describe the rest."""
        program = self._program
        roots, code = shipment.code_of(program, self._state)
        shipment.note_sent(draft, code)
        if self._campaign:
            code += shipment.code_of(replace(program, code_path=[program.directory]), self._state)[1]
        if program.function:
            code += map(str, [*program.call.code, program.call.arguments, program.call.parameters])
            shutil.copy(program.call.arguments, draft.arguments_file)
            shutil.copy(program.call.outline, draft.outline)
        requests, data = {}, []
        for site, resolved in self._resolved.items():
            paths = {
                name: list(map(_shipped_as, getattr(resolved.request, name)))
                for name in ("inputs", "stage_in", "freeze")
            }
            data += [
                path
                for named in paths.values()
                for path in named
                if os.path.isabs(path) and os.path.exists(path)
            ]
            requests[site] = resolved.request.to_json() | paths
        shipped = [*code, *(found for path in data for found in shipment.files_under(path))]
        with open(draft.shipment, "wb", opener=files.private_opener) as archive:
            shipment.pack(shipped, archive, commits.of_program(program, self._state) or "")
        first = next(iter(self._resolved.values()))
        order: Order = {
            "program": replace(program, code_path=roots).to_json(),
            "is_running": self._is_running,
            "campaign": asdict(self._campaign) if self._campaign else None,
            "given": sorted(first.given),
            "inherited": [f"{first.stock_section}.{name}" for name in first.inherited],
            "asked": self._asked,
            "dask": config.distributed_settings(),
        }
        files.publish_json(draft.order, {"order": order, "requests": requests})
        files.publish_json(
            draft.fetch_ledger, {"here": {path: signature(path) for path in shipped}, "there": {}}
        )

    def preview(self) -> Preview:
        site = self._ranked()[0]
        if not (frontend := directory.frontend(site)):
            return self._here(site).preview()
        with tempfile.TemporaryDirectory() as draft:
            self._order(RunPaths(draft))
            return Preview(**_send(frontend, RunPaths(draft), self.run_id, may_queue=True)["preview"])

    def book(self) -> RunState:
        ranked = self._ranked()
        draft = StatePaths(self._state).hidden(self.run_id)
        self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.path.mkdir(mode=0o700, parents=True)
        try:
            self._order(draft)
            # A site that takes the run now beats one that would keep it waiting.
            return self._first_taker(ranked, draft, [False, True] if len(ranked) > 1 else [True])
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)

    def _first_taker(self, ranked: Sequence[str], draft: RunPaths, rounds: Sequence[bool]) -> RunState:
        refusals: dict[str, Refused] = {}
        for may_queue in rounds:
            for site in ranked:
                try:
                    return self._book_at(site, draft, may_queue)
                except Refused as error:
                    refusals[site] = error
                except BackendDown as error:
                    # Its answer may be all that was lost, so no other site is asked.
                    raise BackendDown(
                        f"{error} If it broke off midway, 'oarnight status' there shows run {self.run_id}."
                    ) from None
        if len(self._resolved) == 1:
            raise refusals[ranked[0]]
        raise nowhere([*(f"{site} refused: {error}" for site, error in refusals.items()), *self.notes])

    def _book_at(self, site: str, draft: RunPaths, may_queue: bool) -> RunState:
        if not (frontend := directory.frontend(site)):
            submission = self._here(site)
            state = submission.book(may_queue)
            self._receipt = submission.receipt(state)
            return state
        answer = offer(frontend, draft, self.run_id, may_queue)
        self._receipt = answer["receipt"]
        settle_mirror(draft, frontend, answer)
        folder = RunFolder(draft.path.rename(StatePaths(self._state).run(self.run_id).path))
        return RunState(folder, folder.history())

    def receipt(self, state: RunState) -> str:
        return text.printable("\n".join([self._receipt, *(f"  {'Note':<10}{note}" for note in self.notes)]))


def _shipped_as(path: str) -> str:
    """A path that exists here is shipped. Any other is the site's own."""
    local = os.path.abspath(os.path.expanduser(path))
    return local if os.path.exists(local) else path


def _send(frontend: Frontend, paths: RunPaths, run_id: str, may_queue: bool) -> Any:
    stored = files.read_json(paths.order)
    request = stored["requests"][frontend.site]
    arguments = {"run_id": run_id, "order": stored["order"], "request": request}
    return frontend.ask("book", send=paths.shipment, may_queue=may_queue, **arguments)


def offer(frontend: Frontend, paths: RunPaths, run_id: str, may_queue: bool) -> Booking:
    return cast(Booking, _send(frontend, paths, run_id, may_queue))


def settle_mirror(paths: RunPaths, frontend: Frontend, answer: Booking) -> None:
    mirror.absorb(paths, answer["picture"])
    remote = {"frontend": asdict(frontend), "directory": answer["directory"]}
    files.publish_json(paths.request_file, files.read_json(paths.order)["requests"][frontend.site])
    files.publish_json(paths.record_file, answer["record"] | {"remote": remote})
    # The archive serves only to move a waiting run to another site.
    if RunFolder(paths.path).history().jobs:
        paths.shipment.unlink(missing_ok=True)
