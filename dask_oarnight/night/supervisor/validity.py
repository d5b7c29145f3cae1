"""The checks at the start of an attempt: what changed since the afternoon, and which results still hold."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace

from dask_oarnight.errors import DamagedRun
from dask_oarnight.freezing import booked_table, changes
from dask_oarnight.freezing.snapshot import Snapshot
from dask_oarnight.freezing.view import View
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.night.staging.patterns import is_named
from dask_oarnight.night.supervisor import admission
from dask_oarnight.observer import building
from dask_oarnight.options.request import Request
from dask_oarnight.runs import files
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal
from dask_oarnight.saving import need
from dask_oarnight.saving.dependencies.conditions import Conditions
from dask_oarnight.saving.dependencies.packages import PackageTable


@dataclass(frozen=True)
class CodeChoice:
    """The version of the code to run, what its results rest on, and what the user should know."""

    version: int
    snapshot: Snapshot
    results: dict[str, int | str]
    former_tree: str
    notes: list[str]


def choose_code(folder: RunFolder, number: int, journal: Journal) -> CodeChoice:
    """The newest that came in time."""
    history = admission.settle_code(folder, number, journal)
    version = history.code_version(number)
    snapshot = Snapshot(folder.code(version))
    results, why_not_reused = results_for(history, number, snapshot, folder.request)
    notes, former_tree = changes.packages(snapshot), ""
    if why_not_reused and (any(folder.results.glob("*/*.index")) or folder.all_autosaved()):
        notes.append(why_not_reused)
    try:
        former_tree = changes.former_tree(folder, history, str(results["folder"]))
        notes += changes.prepare(folder, history, version, number)
    except (OSError, DamagedRun) as error:
        notes.append(f"The files that have changed since the booking could not be listed: {error}")
    return CodeChoice(version, snapshot, results, former_tree, notes)


def with_observer(
    folder: RunFolder, number: int, code: CodeChoice, plan: Plan
) -> tuple[Plan, dict[str, str]]:
    """The plan, with what it needs of the observer library; and the variables with which the script loads it.

    Call it once the start is recorded, since who changed a file is told from that. It adds to the code's notes.
    """
    plan, table = replace(plan, saves_results=need.saves_results(folder, code.snapshot)), None
    with suppress(OSError, DamagedRun):  # Modules then count one by one, and the run names the changed files.
        if plan.saves_results:
            packages = PackageTable.read(code.snapshot.program.package_path)
            files.publish_json(folder.package_table(number), asdict(packages))
        table = booked_table.write(View(str(folder), code.version, number))
    try:
        plan = replace(plan, booked_table=str(table or ""))
        variables = plan.observer_variables(folder)
    except building.Unavailable as error:
        code.notes.append(building.consequence(error, plan.saves_results))
        plan, variables = replace(plan, booked_table=""), {}
        if table:
            table.unlink()
    with suppress(OSError, DamagedRun):  # They are listed again as the attempt ends.
        code.notes.extend(changes.at_night(folder, code.version, number))
    return plan, variables


def results_for(
    history: History, number: int, snapshot: Snapshot, request: Request
) -> tuple[dict[str, int | str], str | None]:
    """What this attempt's results rest on, as its journal records it; and why earlier ones do not hold."""
    home = os.environ.get("OARNIGHT_DIRECTORY", snapshot.program.directory)

    def came_home(path: str) -> bool:
        return is_named(os.path.relpath(path, home), request.stage_out)

    conditions = Conditions(history, number, snapshot, request, came_home)
    folder, changed = conditions.choose_folder()
    why_not = f"Earlier results are not reused: the {' and '.join(changed)} changed." if changed else None
    return conditions.digests | {"folder": folder}, why_not
