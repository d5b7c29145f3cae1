"""The process that runs one claimed entry, with its stored config and seed, under its own id."""

import importlib.util
import os
import runpy
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from dask_oarnight.campaigns.databases import Database, Document
from dask_oarnight.campaigns.sacred_queue import Queue
from dask_oarnight.freezing import view
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.night.common import process
from dask_oarnight.night.context import session

# Sacred's options that say how a run goes. The others say where it is recorded, or that it is queued.
_KEPT_OPTIONS = ("--beat_interval", "--beat-interval", "--capture", "--loglevel")


class _Found(BaseException):
    """The experiment's file tried to start a run of its own."""


def _sacred(*module: str) -> Any:
    """Sacred is the experiment's dependency, not ours."""
    return importlib.import_module(".".join(["sacred", *module]))


def _is_as_queued(base: str, experiment: Document, database: Database) -> bool:
    """Whether the files in the experiment's folder are the ones that Sacred stored with the entry."""
    chunks = database.client[database.name]["fs.chunks"]
    for name, file_id in experiment.get("sources", ()):
        path = Path(base, name)
        parts = chunks.find({"files_id": file_id}).sort("n")
        if not path.is_file() or path.read_bytes() != b"".join(part["data"] for part in parts):
            return False
    return True


def _folder_of(experiment: Document, snapshot: Snapshot, booked_from: str) -> str:
    # A run that was sent from another machine has that machine's paths under a folder of its own.
    shipped = snapshot.program.directory.removesuffix(booked_from.rstrip("/")) + experiment["base_dir"]
    return str(shipped if os.path.isdir(shipped) else experiment["base_dir"])


def _load(path: str, name: str) -> Any:
    """Import the file. Only if that shows no experiment is its ``__main__`` part run, up to the first run."""
    kind = _sacred().Experiment

    def refuse_to_run(experiment: Any, *_: Any, **__: Any) -> NoReturn:
        raise _Found(experiment)

    def chosen(namespace: dict[str, Any]) -> Any:
        found = {id(value): value for value in namespace.values() if isinstance(value, kind)}.values()
        named = [experiment for experiment in found if experiment.path == name] or list(found)
        return named[0] if len(named) == 1 else None

    sys.argv = [path]
    directory, module_name = Path(path).parent, Path(path).stem
    sys.path.insert(0, str(directory))
    # In a package, it was probably queued with "python -m", and may use relative imports.
    while (directory / "__init__.py").exists() and directory != directory.parent:
        directory, module_name = directory.parent, f"{directory.name}.{module_name}"
    if str(directory) not in sys.path[:1]:
        sys.path.insert(1, str(directory))
    spec = importlib.util.spec_from_file_location(module_name, path)
    if not spec or not spec.loader:
        sys.exit(f"{path} is not a Python file.")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(module_name, module)
    stock = kind.run, kind.run_commandline
    kind.run = kind.run_commandline = refuse_to_run
    try:
        spec.loader.exec_module(module)
        experiment = chosen(vars(module)) or chosen(runpy.run_path(path, run_name="__main__"))
    except _Found as found:
        experiment = found.args[0]
    finally:
        kind.run, kind.run_commandline = stock
    return experiment or sys.exit(f"{path} defines no Sacred experiment {name!r} at its top level.")


def _observer(database: Database, entry: Document) -> Any:
    queued, stock = entry["experiment"], _sacred("observers").MongoObserver

    class Observer(stock):  # type: ignore[misc, valid-type]
        """Records the run in the entry that was claimed."""

        def save(self) -> None:
            # The entry must go on naming the folder that it was queued from, which may be on another machine.
            self.run_entry["experiment"].update({key: queued[key] for key in ("name", "base_dir")})
            super().save()

    prefix = database.collection.removesuffix("runs")
    names = (
        {"collection_prefix": prefix[:-1]} if prefix.endswith("_") else {"collection": database.collection}
    )
    observer = Observer(client=database.client, db_name=database.name, overwrite=entry["_id"], **names)
    # Sacred writes the whole entry back at each heartbeat, and the claim is not its to write.
    del observer.overwrite["oarnight"]
    return observer


def _interrupt(*_: object) -> NoReturn:
    """Sacred records this one as INTERRUPTED. SIGTERM would leave the entry RUNNING."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    restore = _sacred("serializer").restore
    own = session()
    assert own
    queue = Queue.load(own.folder)
    database = queue.databases[int(sys.argv[1])]
    with database.speaking():
        entry = database.runs.find_one({"_id": int(sys.argv[2])})
        assert entry
        snapshot = Snapshot(own.folder.code(own.plan.code_version))
        base = _folder_of(entry["experiment"], snapshot, queue.directory)
        with view.suspended():
            is_as_queued = _is_as_queued(base, entry["experiment"], database)
    process.enter(own.folder, own.attempt, own.plan, with_code=not is_as_queued)
    path = os.path.realpath(os.path.join(base, entry["experiment"]["mainfile"]))
    signal.signal(signal.SIGTERM, _interrupt)
    experiment = _load(path, entry["experiment"]["name"])
    experiment.observers[:] = [_observer(database, entry)]
    meta = entry.get("meta") or {}
    options = {key: value for key, value in (meta.get("options") or {}).items() if key in _KEPT_OPTIONS}
    experiment.run(
        entry["command"],
        # The whole config is given, so Sacred would object to each value that only a named config defines.
        config_updates=restore(entry["config"]),
        options=options | {"--force": True},
        # It links the metrics of earlier tries, to which Sacred appends.
        info=restore(entry.get("info") or {}),
        meta_info=meta,
    )
