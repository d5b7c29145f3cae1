"""Ties ``autosave`` to Dask's scheduler: its graphs, its transitions, its workers and the clean stop."""

import asyncio
import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from dask.typing import Key
from distributed import Scheduler, SchedulerPlugin

from dask_oarnight.dask_internals import graphs
from dask_oarnight.night.common.places import validity_for
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.saving.autosave.ledger import SavedWork
from dask_oarnight.saving.autosave.planner import GraphPlan, ReusePlanner
from dask_oarnight.saving.autosave.tasks import TaskReport
from dask_oarnight.saving.autosave.vertices import Vertex, VertexTable
from dask_oarnight.saving.dependencies import script_progress
from dask_oarnight.saving.dependencies.lasting_state import Surroundings
from dask_oarnight.saving.dependencies.validity import Validity
from dask_oarnight.saving.store.records import Value
from dask_oarnight.transport import autosave_messages as messages

logger = logging.getLogger("dask_oarnight")

# A killed scheduler loses the records of this many seconds.
_JOURNAL_PERIOD = 0.03
_SUMMARY_PERIOD = 2
_LONGEST_DIGEST, _LONGEST_WAIT_FOR_WORKERS = 600, 120
# Looking for links whose files are gone may take this share of the time.
_TRIM_SHARE = 0.05
Result = TypeVar("Result")
# At the clean stop, a worker stores this much at a time, so that the best values are safe first.
_BATCH_BYTES, _BATCH_VALUES = 2**25, 64


def start(
    scheduler: Scheduler, folder: RunFolder, attempt: int, plan: Plan, note: Callable[[str], None]
) -> "Autosaver | None":
    """None if it cannot work, and the run then says why."""
    try:
        autosaver = Autosaver(
            scheduler, folder, attempt, validity_for(folder, attempt, plan, plan.control_scratch), note
        )
    except OSError as error:
        note(f"autosave is off for this attempt, since its folder cannot be used: {error}.")
        return None
    return autosaver if autosaver.install() else None


class Autosaver(SchedulerPlugin):
    """Raises ``OSError`` if its folder cannot be used."""

    name = "oarnight-autosave"

    def __init__(
        self,
        scheduler: Scheduler,
        folder: RunFolder,
        attempt: int,
        validity: Validity,
        note: Callable[[str], None],
    ) -> None:
        self._scheduler, self._note = scheduler, note
        self._loop = asyncio.get_running_loop()
        self._summary_file = folder.autosave_summary_file(attempt)
        directory = folder.autosaved(Path(validity.places.results).name)
        # A script that is mended and run again in the same attempt adds to its figures.
        self._ledger = SavedWork(
            directory, folder.request.autosave_budget, attempt, folder.autosave_summary(attempt)
        )
        self._table = VertexTable(self._digest_scattered)
        self._planner = ReusePlanner(
            self._table, self._ledger.earlier, validity, directory, self._surroundings
        )
        self._known_surroundings: list[Surroundings] = []
        self._has_waited = False
        self._plans: dict[str, GraphPlan] = {}
        # Vertices that could not be loaded, by the key that computes them again: before it is planned, and after.
        self._failed_loads: dict[Key, Vertex] = {}
        self._twins: dict[Key, Vertex] = {}
        self._is_off, self._can_write = False, True
        self._writing, self._has_news = asyncio.Lock(), asyncio.Event()
        self._published: object = None

    def install(self) -> bool:
        """False if this Dask cannot be followed."""
        scheduler = self._scheduler
        if not graphs.before_scatter(scheduler, self._forget_scattered):
            return False
        if not graphs.rewrite_graphs(scheduler, self._rewrite, self._discard_plan):
            return False
        scheduler.handlers[messages.Reserve.op] = self._reserve
        scheduler.handlers[messages.LoadFailed.op] = self._load_failed
        scheduler.handlers[messages.SetUpChanged.op] = self._forget_surroundings
        scheduler.add_plugin(self)
        self._writers = [asyncio.create_task(work) for work in (self._keep_writing(), self._keep_trimming())]
        return True

    def _turn_off(self, error: Exception) -> None:
        logger.error("autosave failed", exc_info=error)
        self._is_off = True
        words = f"autosave failed with {error!r}, and is off for the rest of this attempt. The computation goes on."
        self._loop.call_soon_threadsafe(self._note, words)

    # In Dask's thread for graphs.

    def _rewrite(self, submission: graphs.SentGraph) -> GraphPlan | None:
        self._planner.working_directory = self._scheduler.get_metadata([messages.WORKING_DIRECTORY], None)
        if self._ledger.earlier:
            self._planner.seen_by_script = script_progress.read(self._planner.validity.places.scratch)
        plan = self._plan(submission)
        self._on_loop(self._settle(submission, plan))
        return plan

    def _on_loop(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _plan(self, submission: graphs.SentGraph) -> GraphPlan | None:
        key = next((key for key in submission.wanted if key in self._failed_loads), None)
        if key is not None:
            return self._plan_again(key)
        try:
            if not self._is_off:
                return self._planner.plan(
                    submission.graph, submission.wanted, submission.order, submission.actors
                )
        except Exception as error:
            self._turn_off(error)
        return None

    def _plan_again(self, key: Key) -> GraphPlan:
        """Dask passes an error here to the task that asked."""
        failed = self._failed_loads.pop(key)
        # After a lost worker, plain Dask draws again too.
        loaded = (
            []
            if failed.has_ended
            else [vertex for vertex in list(self._ledger.vertices.values()) if vertex.is_loaded]
        )
        plan = self._planner.plan_again(failed, key, loaded)
        self._twins[key] = failed
        return plan

    def _digest_scattered(self, keys: list[Key]) -> Mapping[Key, str]:
        return self._on_loop(self._ask_digests(keys))

    def _surroundings(self) -> list[Surroundings]:
        known = self._known_surroundings
        return known or self._on_loop(self._ask_surroundings())

    # On the scheduler's loop.

    async def _settle(self, submission: graphs.SentGraph, plan: GraphPlan | None) -> None:
        self._ledger.note_sender(submission.sender)
        self._ledger.summary.script_resumes = bool(self._planner.seen_by_script.newest)
        if plan:
            self._ledger.settle(plan)
            self._plans[submission.stimulus_id] = plan

    async def _ask_surroundings(self) -> list[Surroundings]:
        """They hold until a worker comes, or something is sent to the workers, or a task alters one."""
        give_up = time.monotonic() + _LONGEST_WAIT_FOR_WORKERS
        while not self._scheduler.workers and time.monotonic() < give_up and not self._has_waited:
            await asyncio.sleep(0.05)
        self._has_waited = not self._scheduler.workers
        known = self._known_surroundings = []
        replies = await self._scheduler.broadcast(msg=messages.AskSurroundings().to_json(), on_error="ignore")
        known += (
            Surroundings(*json.loads(reply)) for reply in set(replies.values()) if isinstance(reply, str)
        )
        return known

    def _forget_surroundings(self) -> None:
        self._known_surroundings = []

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._forget_surroundings()

    def _by_holder(self, keys: Iterable[Key]) -> dict[str, list[Key]]:
        held = defaultdict(list)
        for key in keys:
            task = self._scheduler.tasks.get(key)
            if task and task.who_has:
                held[next(iter(task.who_has)).address].append(key)
        return held

    async def _ask(self, address: str, message: messages.DigestValues | messages.StoreValues) -> list[Any]:
        """One answer for each key, or none at all if the worker is gone."""
        replies = await self._scheduler.broadcast(msg=message.to_json(), workers=[address], on_error="ignore")
        return list(replies.get(address, ()))

    async def _ask_digests(self, keys: list[Key]) -> dict[Key, str]:
        digests = {}

        async def ask(address: str, own: list[Key]) -> None:
            answers = await self._ask(address, messages.DigestValues(own))
            digests.update({key: digest for key, digest in zip(own, answers, strict=False) if digest})

        with suppress(asyncio.TimeoutError):  # What rests on that data is not saved.
            asked = (ask(address, own) for address, own in self._by_holder(keys).items())
            await asyncio.wait_for(asyncio.gather(*asked), _LONGEST_DIGEST)
        return digests

    def _forget_scattered(self, keys: Iterable[Key]) -> None:
        """A key may be given new content."""
        for key in keys:
            if vertex := self._table.by_key.pop(key, None):
                vertex.version = None
                self._ledger.forget(key)

    def _discard_plan(self, stimulus_id: str) -> None:
        self._plans.pop(stimulus_id, None)

    def update_graph(self, scheduler: Scheduler, *, stimulus_id: str = "", **kwargs: Any) -> None:
        if plan := self._plans.get(stimulus_id):
            self._ledger.adopt(
                plan, lambda key: key not in scheduler.tasks or scheduler.tasks[key].state == "released"
            )

    def transition(self, key: Key, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        try:
            if finish == "processing" and not self._is_off:
                self._ledger.start(key)
            elif finish == "memory" and start == "processing":
                self._finish(key, kwargs.get("startstops", ()))
            elif finish == "erred":
                self._ledger.fail(key)
            elif finish == "forgotten":
                self._ledger.forget(key)
        except Exception as error:
            self._turn_off(error)

    def _finish(self, key: Key, phases: Iterable[Mapping[str, Any]]) -> None:
        report = graphs.take_report(self._scheduler, key)
        if self._is_off:
            return
        seconds = sum(phase["stop"] - phase["start"] for phase in phases if phase["action"] == "compute")
        outcome = TaskReport.received(report) if report else None
        if outcome and outcome.has_altered:
            self._forget_surroundings()
        self._ledger.finish(key, outcome, seconds)
        self._has_news.set()
        if failed := self._twins.pop(key, None):
            failed.version = self._ledger.vertices[key].version

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._ledger.space.forget_writer(worker)

    async def _reserve(self, worker: str, size: int, debt: float, full: tuple[str, int] | None) -> Any:
        space = self._ledger.space
        if full:
            space.close(*full)
        grant = space.reserve(worker, size, debt, len(self._scheduler.workers))
        # The files that made way must be gone before the new one is filled.
        if space.unneeded or self._writing.locked():
            await self._write_journal()
        return grant and tuple(grant)

    def _load_failed(self, key: Key, new_key: Key, error: str) -> None:
        vertex = self._ledger.vertices[key]
        self._ledger.drop_value(vertex)
        self._ledger.summary.count_not_reused(vertex.name, f"its saved value cannot be loaded ({error})")
        self._failed_loads[new_key] = vertex

    async def store_what_is_in_memory(self, patience: float) -> None:
        """At the clean stop. The values that spare the most time for their size go first."""
        tasks = self._scheduler.tasks
        in_memory = [key for key in self._ledger.vertices if key in tasks and tasks[key].state == "memory"]
        vertices = {vertex.key: vertex for vertex in self._ledger.worth_storing(in_memory)}
        best_first = sorted(vertices, key=lambda key: -vertices[key].debt / max(tasks[key].nbytes, 1))
        sizes = {key: tasks[key].nbytes for key in best_first}
        by_worker = (
            self._store_on(address, [vertices[key] for key in keys], sizes)
            for address, keys in self._by_holder(best_first).items()
        )
        with suppress(asyncio.TimeoutError):  # The rest is computed again.
            await asyncio.wait_for(asyncio.gather(*by_worker), patience)
        await self.flush()

    async def _store_on(self, address: str, vertices: list[Vertex], sizes: Mapping[Key, int]) -> None:
        batch, size = [], 0
        for vertex in vertices:
            if not vertex.is_covered:
                batch.append(vertex)
                size += sizes[vertex.key]
            if batch and (size >= _BATCH_BYTES or len(batch) >= _BATCH_VALUES or vertex is vertices[-1]):
                versions = [own.version for own in batch]
                order = messages.StoreValues([own.key for own in batch], [own.debt for own in batch])
                for own, version, value in zip(
                    batch, versions, await self._ask(address, order), strict=False
                ):
                    if value:
                        self._ledger.add_value(own, Value(*value), version)
                batch, size = [], 0

    async def _keep_writing(self) -> None:
        published, had_saved = -float("inf"), False
        while True:
            self._has_news.clear()
            await self._write_journal()
            # The first value is news at once: without it, the run books no further attempt.
            has_saved = bool(self._ledger.summary.saved)
            if has_saved != had_saved or time.monotonic() - published > _SUMMARY_PERIOD:
                await self._write_summary()
                published, had_saved = time.monotonic(), has_saved
            await asyncio.sleep(_JOURNAL_PERIOD if self._can_write else _SUMMARY_PERIOD)
            with suppress(asyncio.TimeoutError):  # Other changes can wait that long.
                await asyncio.wait_for(self._has_news.wait(), _SUMMARY_PERIOD)

    async def _keep_trimming(self) -> None:
        while True:
            began = time.monotonic()
            await self._trim_links()
            await asyncio.sleep(max(0.2, (time.monotonic() - began) / _TRIM_SHARE))

    async def _trim_links(self) -> None:
        space = self._ledger.space
        with suppress(OSError):  # The file server may answer next time.
            space.linked = await asyncio.to_thread(self._planner.links.trim, space.room_for_links)

    async def flush(self) -> None:
        await self._write_journal()
        await self._trim_links()
        await self._write_summary()

    async def _write_journal(self) -> None:
        async with self._writing:
            if self._ledger.has_changes:
                changes = self._ledger.changes()
                try:
                    await asyncio.to_thread(self._ledger.write, *changes)
                    self._ledger.note_written(*changes)
                    self._can_write = True
                except OSError as error:
                    self._can_write = False
                    self._note(f"autosave cannot write ({error.strerror}). The computation goes on.")

    async def _write_summary(self) -> None:
        async with self._writing:
            self._ledger.update_summary()
            self._ledger.summary.is_on = not self._is_off
            content = asdict(self._ledger.summary)
            if content != self._published:
                with suppress(OSError):  # The figures are not worth failing for.
                    await asyncio.to_thread(files.publish_json, self._summary_file, content)
                    self._published = content
