"""The site's end of an ssh exchange. It answers one question, and exits."""

import json
import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dask_oarnight import errors
from dask_oarnight.booking import backlog
from dask_oarnight.booking.creation import Campaign
from dask_oarnight.booking.receipt import receipt
from dask_oarnight.booking.submission import LocalSubmission, for_this_machine, open_finder
from dask_oarnight.booking.window_finder import Outlook
from dask_oarnight.control import actions, removal
from dask_oarnight.control.local_run import LocalRun
from dask_oarnight.control.revision import Revision
from dask_oarnight.errors import OARNightError, Refused
from dask_oarnight.freezing.program import Program
from dask_oarnight.freezing.snapshot import Snapshot, signature
from dask_oarnight.options import config
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files, typed_json
from dask_oarnight.runs.folder import RunFolder, find
from dask_oarnight.runs.next_step import is_in_backlog
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.typed_json import Json
from dask_oarnight.sites import mirror, shipment
from dask_oarnight.sites.protocol import ANSWER_MARK, VERSION, Booking, Commands, Order, Picture
from dask_oarnight.tracking.refresh import refresh_status, refresh_statuses
from dask_oarnight.tracking.state import RunState


class Site:
    """Each public method is an operation that the user's machine calls by name."""

    def __init__(self, state_directory: str | None) -> None:
        self._state = config.state_directory(state_directory)
        self._paths = StatePaths(self._state)
        # Receipts then print commands without this path, as the user's own machine needs them.
        config.dask_config().set({f"jobqueue.{config.SECTION}.state-directory": str(self._state)})
        # Files to send after the answer.
        self.outgoing: list[str] | None = None

    def _request(self, stored: Json) -> Request:
        return replace(Request.from_json(stored), state_directory=str(self._state), python=None)

    def _has(self, run_id: str) -> bool:
        return self._paths.run(run_id).path.exists()

    def plan(self, request: Json, asked: int, at: str | None = None) -> Outlook:
        # The user's machine has settled these two, whatever they follow from.
        resolved = config.Resolved(self._request(request), frozenset({"reservation", "nodes"}), ())
        finder, notes = open_finder(for_this_machine(resolved).request, required=True)
        return finder.outlook(asked, at, notes)

    def book(self, run_id: str, order: Order, request: Json, may_queue: bool) -> Booking | Json:
        workspace = self._paths.work / run_id
        if self._has(run_id):
            raise Refused(f"Run {run_id} is already there. Do two of the sites share a home?")
        try:
            submission = self._submission(run_id, order, request)
            if submission.request.dry_run:
                shutil.rmtree(workspace)
                return {"preview": vars(submission.preview())}
            state = submission.book(may_queue)
        except BaseException:
            if not self._has(run_id):
                shutil.rmtree(workspace, ignore_errors=True)
            raise
        if order["program"]["function"]:
            self._drop_call(run_id, order["program"])
        return self._booked(state, submission.notes)

    def _drop_call(self, run_id: str, sent: Json) -> None:
        """The run has its own copy of the function's files."""
        shutil.rmtree(
            f"{self._paths.brought_files(run_id)}{Program.from_json(sent).call.directory}", ignore_errors=True
        )

    def _program(self, run_id: str, sent: Program) -> Program:
        """With the paths of this site."""
        root = str(self._paths.brought_files(run_id))
        # A command on the user's PATH is not shipped, and is looked for on this site's.
        is_brought = sent.is_python or os.path.exists(root + sent.script)
        return replace(
            Program.of_script(root + sent.script if is_brought else sent.argv[0]),
            is_python=sent.is_python,
            module=sent.module,
            argv=sent.argv,
            flags=sent.flags,
            directory=os.path.realpath(root + sent.directory),
            code_path=[root + path for path in sent.code_path],
            function=sent.function,
        )

    def _unpack(self, run_id: str, frozen: Sequence[str] = ()) -> None:
        """Within the ``frozen`` folders, what was brought before and is not now has been deleted by the user."""
        workspace = self._paths.work / run_id
        self._state.mkdir(mode=0o700, parents=True, exist_ok=True)
        workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        root = str(self._paths.brought_files(run_id))
        paths = shipment.unpack(sys.stdin.buffer, root)
        earlier = files.read_json(self._paths.brought_list(run_id))
        for path in (Path(root + path) for path in earlier.keys() - paths):
            if any(str(parent) in frozen for parent in path.parents):
                path.unlink(missing_ok=True)
        files.publish_json(
            self._paths.brought_list(run_id), earlier | {path: signature(root + path) for path in paths}
        )

    def _submission(self, run_id: str, order: Order, stored: Json) -> LocalSubmission:
        self._unpack(run_id)
        root, sent = str(self._paths.brought_files(run_id)), Program.from_json(order["program"])
        os.makedirs(root + sent.directory, exist_ok=True)
        os.chdir(root + sent.directory)

        def here(path: str) -> str:
            """What was shipped, by its name on the user's machine; else a path of this site."""
            return (
                root + path if os.path.isabs(path) and path != "/" and os.path.exists(root + path) else path
            )

        program = self._program(run_id, sent)
        request = self._request(stored)
        request = replace(
            request,
            inputs=tuple(map(here, request.inputs)),
            stage_in=tuple(map(here, request.stage_in)),
            freeze=tuple(map(here, request.freeze)),
        )
        resolved = config.Resolved(request, frozenset(order["given"]), tuple(order["inherited"]))
        campaign = Campaign(**order["campaign"]) if order["campaign"] else None
        submission = LocalSubmission(resolved, program, order["is_running"], campaign, run_id, order["asked"])
        submission.dask_settings = order["dask"]
        return submission

    def _booked(self, state: RunState, notes: list[str]) -> Booking:
        record = state.folder.record
        fetch = (
            f"It runs at {record.site}. 'oarnight fetch {record.id}' brings back the files that it writes."
        )
        return self._answer(state, receipt(state, [fetch, *notes]))

    @staticmethod
    def _answer(state: RunState, words: str) -> Booking:
        return {
            "record": state.folder.record.to_json(),
            "directory": str(state.folder),
            "receipt": words,
            "picture": mirror.picture(state.folder, None, None, ""),
        }

    def look(self, runs: dict[str, dict[str, int] | None], pattern: str) -> dict[str, Picture]:
        problems: list[str] = []
        present = [find(self._state, run_id) for run_id in runs if self._has(run_id)]
        states = refresh_statuses(present, problems)
        if len(states) < len(present):
            raise errors.DamagedRun(" ".join(problems))
        print(*problems, sep="\n", file=sys.stderr)
        return {s.folder.id: mirror.picture(s.folder, s.job, runs[s.folder.id], pattern) for s in states}

    def cancel(self, run_id: str) -> bool:
        return actions.cancel(find(self._state, run_id))

    def resume(self, run_id: str, **options: object) -> Booking:
        folder = find(self._state, run_id)
        wish = typed_json.load(actions.Resumption, options)
        if wish.update_code:
            self._take_code(run_id, for_update=False)
        return self._booked(*actions.resume(folder, wish))

    def change(self, run_id: str, revision: Json, may_give_up: bool) -> Booking:
        run = LocalRun(find(self._state, run_id))
        return self._answer(*run.change(self._revision(run.folder, revision), may_give_up))

    def again(self, run_id: str, revision: Json) -> Booking:
        from dask_oarnight.control.again import again

        old = find(self._state, run_id)
        state, notes = again(old, self._revision(old, revision))
        # The frozen code names the paths of the files that the first run brought.
        (self._paths.work / state.folder.id).symlink_to((self._paths.work / run_id).resolve().name)
        return self._booked(state, notes)

    @staticmethod
    def _revision(folder: RunFolder, sent: Json) -> Revision:
        """Its relative paths start from the run's own directory."""
        os.chdir(folder.record.directory)
        return typed_json.load(Revision, sent)

    def _take_code(self, run_id: str, for_update: bool) -> LocalRun:
        run = LocalRun(find(self._state, run_id))
        run.ready_for_new_code(for_update)
        self._unpack(run_id, run.folder.request.freeze)
        return run

    def results_at_stake(self, run_id: str, for_update: bool) -> str | None:
        return self._take_code(run_id, for_update).results_at_stake(for_update)

    def update(self, run_id: str, keep_results: bool) -> Booking:
        return self._answer(*self._take_code(run_id, for_update=True).update(keep_results))

    def redefine(self, run_id: str, keep_results: bool, sent: Json) -> Booking:
        try:
            run = self._take_code(run_id, for_update=True)
            return self._answer(*run.update(keep_results, self._program(run_id, Program.from_json(sent))))
        finally:
            self._drop_call(run_id, sent)

    def outcome(self, run_id: str, attempt: int, name: str) -> None:
        """Sends what the function returned or raised, if that attempt left it."""
        path = find(self._state, run_id).attempt(attempt) / name
        files.see_new_files(path.parent)
        self.outgoing = [str(path)] if path.exists() else []

    def deploy(self, restrict_to: str | None) -> list[str]:
        problems: list[str] = []
        backlog.deploy(self._state, problems, restrict_to)
        return problems

    def withdraw(self, run_id: str, even_if_booked: bool = False) -> bool:
        """Forget a run that has never had a job, because another site has taken it."""
        folder = find(self._state, run_id)
        if even_if_booked:
            actions.cancel(folder)
        with folder.claim():
            history = refresh_status(folder).history
            if not even_if_booked and (history.jobs or not is_in_backlog(history, time.time())):
                return False
            doomed = folder.path.rename(self._paths.hidden(run_id, ".withdrawn").path)
        for directory in (doomed, self._paths.work / run_id):
            shutil.rmtree(directory)
        return True

    def remove(self, run_id: str) -> str | None:
        if reason := removal.still_awaited(self._state).get(run_id):
            raise Refused(f"Run {run_id} stays: {reason}.")
        kept = LocalRun(find(self._state, run_id)).remove() if self._has(run_id) else []
        places = [*kept, str(self._paths.work / run_id)]
        return ", ".join(filter(os.path.exists, places)) or None

    def rows(self, run_ids: list[str]) -> Json:
        from dask_oarnight.sites import results

        problems: list[str] = []
        wanted = set(run_ids)
        runs = [run for run in results.every_run(self._state, []) if run.record.id in wanted]
        return {"rows": results.gather(runs, problems), "problems": problems}

    def recorded(self, run_id: str) -> Json:
        return LocalRun(find(self._state, run_id)).recorded()

    def report(self, run_id: str) -> str:
        return LocalRun(find(self._state, run_id)).report([])

    def commands(self, run_id: str) -> Commands:
        run = LocalRun(find(self._state, run_id))
        state = RunState(run.folder, run.folder.history())
        return Commands(json=run.command_counts(state), story=run.command_story(state))

    def free_port(self) -> int:
        from dask_oarnight.sites import tunnel

        return tunnel.free_port()

    def fetch(self, run_id: str, known: dict[str, list[int]]) -> dict[str, list[Any]]:
        """By path here: where the file belongs on the user's machine, and its size and date."""
        folder = find(self._state, run_id)
        root = str(self._paths.brought_files(run_id))
        shipped = files.read_json(self._paths.brought_list(run_id))
        places = {
            path: ["project", path.removeprefix(root)]
            for path in shipment.files_under(root)
            if signature(path) != shipped.get(path.removeprefix(root))
        }
        for snapshot in map(Snapshot, sorted(folder.code_versions.iterdir())):
            beside = (path for path in snapshot.written_files() if path.startswith(snapshot.tree + root))
            places |= {
                path: ["project", path.removeprefix(snapshot.tree + root)]
                for path in beside
                if os.path.isfile(path)
            }
        places |= {str(path): ["run", str(path.relative_to(folder.path))] for path in _kept_in(folder)}
        news = {
            path: [*place, signature(path)]
            for path, place in places.items()
            if signature(path) != known.get(path)
        }
        self.outgoing = list(news)
        return news


def _kept_in(folder: RunFolder) -> list[Path]:
    return [path for path in (*removal.beside_ours(folder), folder.report) if path.is_file()]


def main() -> None:
    answer_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    question = json.loads(sys.stdin.buffer.readline())
    if question["verbose"]:
        logging.getLogger("dask_oarnight").addHandler(logging.StreamHandler())
        logging.getLogger("dask_oarnight").setLevel(logging.DEBUG)
    outgoing = None
    try:
        site = Site(question["state"])
        handler: Callable[..., Any] | None = getattr(site, question["op"], None)
        if question["protocol"] != VERSION or handler is None:
            raise Refused(
                f"{question['site']} has another release of dask-oarnight. Run 'oarnight setup {question['site']}'."
            )
        answer, outgoing = {"answer": handler(**question["arguments"])}, site.outgoing
    except (OARNightError, OSError) as error:
        kinds = (kind.__name__ for kind in type(error).__mro__ if kind is not errors.Elsewhere)
        answer = {
            "error": str(error),
            "kind": next((kind for kind in kinds if hasattr(errors, kind)), "OARNightError"),
        }
    with answer_stream:
        answer_stream.write(b"\n" + ANSWER_MARK + json.dumps(answer).encode() + b"\n")
        if outgoing is not None:
            shipment.pack(outgoing, answer_stream)
