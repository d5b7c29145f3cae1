"""Runs Dask graphs under ``autosave`` with no cluster: the real planner, ledger and saver, one task at a time."""

import pickle
from collections import Counter
from contextlib import suppress

import cloudpickle
from dask._task_spec import convert_legacy_graph
from dask.core import flatten
from dask.order import order

from dask_oarnight.runs.autosave_summary import AutosaveSummary
from dask_oarnight.saving.autosave import tasks
from dask_oarnight.saving.autosave.ledger import SavedWork
from dask_oarnight.saving.autosave.planner import ReusePlanner
from dask_oarnight.saving.autosave.task_saver import NotStored, TaskSaver
from dask_oarnight.saving.autosave.vertices import VertexTable


class Killed(BaseException):
    pass


class Night:
    """One attempt of ``run``, an ``Attempts``. Pass ``get`` to Dask as its scheduler.

    It is killed once it has run ``limit`` tasks. Each task counts as having taken ``seconds`` more than it did.
    """

    is_stopping = False

    def __init__(self, run, limit=None, budget=10**9, seconds=0.0, stops_cleanly=False):
        self.limit, self.seconds, self.stops_cleanly = limit, seconds, stops_cleanly
        self.directory = run.folder.autosaved("saved")
        self.summary = AutosaveSummary()
        self.ledger = SavedWork(self.directory, budget, run.number, self.summary)
        run.new_process()
        self.table = VertexTable(lambda keys: {})
        self.planner = ReusePlanner(
            self.table,
            self.ledger.earlier,
            run.witness.validity,
            self.directory,
            lambda: [run.witness.state.surroundings()],
        )
        self.saver = TaskSaver(self, run.witness, self.directory)
        self.may_be_partial = run.may_be_partial
        # By name, the tasks that ran and those that were loaded.
        self.ran, self.loaded = Counter(), Counter()
        self.memory, self._outcomes = {}, {}

    def report(self, key, outcome):
        self._outcomes[key] = outcome

    def reserve(self, size, debt, full):
        if full:
            self.ledger.space.close(*full)
        grant = self.ledger.space.reserve("worker", size, debt, 1)
        self._write()
        return grant

    def compute_again(self, key, error):
        failed = self.ledger.vertices[key]
        self.ledger.drop_value(failed)
        loaded = [vertex for vertex in self.ledger.vertices.values() if vertex.is_loaded]
        self._carry_out(self.planner.plan_again(failed, f"again-{key}", loaded), {f"again-{key}"})
        return self.memory[f"again-{key}"]

    def get(self, graph, keys, **_):
        graph = graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph
        graph = convert_legacy_graph(pickle.loads(cloudpickle.dumps(dict(graph))))
        wanted = set(flatten([keys]))
        plan = self.planner.plan(graph, wanted, {})
        tasks.executor = self.saver
        try:
            self.before_tasks()
            self._carry_out(plan, wanted)
            return self._nested(keys)
        finally:
            tasks.executor = None
            self._write()
            self.ledger.update_summary()
            for key in list(self.ledger.vertices):
                self.ledger.forget(key)
            self.memory.clear()

    def before_tasks(self):
        """For a test to replace."""

    def _nested(self, keys):
        return [self._nested(key) for key in keys] if isinstance(keys, list) else self.memory[keys]

    def _carry_out(self, plan, wanted):
        self.ledger.settle(plan)
        self.ledger.adopt(plan, lambda key: key not in self.ledger.vertices)
        users = Counter(key for spec in plan.graph.values() for key in spec.dependencies)
        for key in sorted(plan.graph, key=order(plan.graph).get):
            if key not in self.memory:
                self._run(key, plan.graph[key])
            users.subtract(plan.graph[key].dependencies)
            for used in plan.graph[key].dependencies - wanted:
                if not users[used]:
                    del self.memory[used]

    def _run(self, key, spec):
        vertex = self.ledger.vertices[key]
        if not vertex.is_loaded and not vertex.is_fixed and self.ran.total() == self.limit:
            for stored in self.ledger.worth_storing(self.memory) if self.stops_cleanly else ():
                with suppress(NotStored):
                    value = self.saver.store_later(self.memory[stored.key], 1)
                    self.ledger.add_value(stored, value, stored.version)
            raise Killed
        if not vertex.is_fixed:
            (self.loaded if vertex.is_loaded else self.ran)[vertex.name] += 1
        self.ledger.start(key)
        if getattr(getattr(spec, "func", None), "orders", None):
            spec.func.orders = spec.func.orders._replace(debt=spec.func.orders.debt + self.seconds)
        self.memory[key] = pickle.loads(cloudpickle.dumps(spec))(self.memory)
        self.ledger.finish(key, self._outcomes.pop(key, None), 0)
        self._write()

    def _write(self):
        changes = self.ledger.changes()
        with suppress(OSError):
            self.ledger.write(*changes)
            self.ledger.note_written(*changes)

    @property
    def explanations(self):
        return "\n".join(self.summary.explanations())

    def stored_bytes(self):
        return sum(path.stat().st_size for path in self.directory.glob("*.values"))
