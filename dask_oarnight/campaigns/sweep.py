"""A sweep at night: the driver, and the task that runs one command."""

import json
import os
import threading
import time
from itertools import islice
from typing import Any

from distributed import Client

from dask_oarnight import text
from dask_oarnight.campaigns import ledger
from dask_oarnight.campaigns.driving import Tasks, cause, fail
from dask_oarnight.campaigns.execution import Execution, own_node, own_session
from dask_oarnight.campaigns.ledger import Ledger
from dask_oarnight.night.context import Session
from dask_oarnight.runs import files
from dask_oarnight.runs.journal import Journal

# The scheduler holds only the next commands, so its memory does not grow with the sweep.
_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_CORE = 200, 8

_writing = threading.Lock()
_journals: dict[int, Journal] = {}


def _record(own: Session, event: str, number: int, **details: Any) -> None:
    with _writing:
        if os.getpid() not in _journals:
            _journals[os.getpid()] = Journal(ledger.journals(own.folder), f"{own.attempt}-{files.HOST}")
        line = {"time": time.time(), "event": event, "attempt": own.attempt, "number": number}
        _journals[os.getpid()].append(line | details)


def run_command(number: int, uid: str, line: str) -> None:
    own, node = own_session(), own_node()
    mark, output = ledger.done_mark(own.folder, number), ledger.output_stem(own.folder, number)
    # Dask runs a task again if its worker died with the result.
    if os.path.islink(mark):
        _record(own, "done", number, **json.loads(os.readlink(mark)))
        return
    execution = Execution(strays=True)
    if execution.too_late:
        return
    _record(own, "started", number, node=node)
    shell = own.folder.request.shebang[2:].split()
    outcome = execution.run([*shell, "-c", "--", line], output, {"OARNIGHT_UID": uid})
    details = {"node": node, "exit_code": outcome.exit_code, "duration": outcome.duration}
    if outcome.stopped:
        _record(own, "stopped", number, **details | {"exit_code": None})
    elif outcome.code:
        _record(own, "erred", number, **details)
        raise outcome.failure(output)
    else:
        # A link is on the file server, whole, when the call returns; and any node finds it in one look-up.
        files.first_to_mark(mark, json.dumps(details))
        _record(own, "done", number, **details)


def drive() -> None:
    own = own_session()
    folder = own.folder
    ledger.journals(folder).mkdir(exist_ok=True)
    before = Ledger(folder, folder.history())
    print(before.tally())
    pending = (entry for entry in before.commands() if before.state(entry[0]) == "pending")
    cores = sum(cores for cores, _ in own.plan.nodes.values())
    in_flight = max(_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_CORE * cores)
    prepared = None
    with Client() as client:
        tasks = Tasks(own, client, "command")
        tasks.announce(before.counts()["pending"])
        while not own.stopping:
            for number, command in islice(pending, in_flight - len(tasks)):
                if prepared != (prepared := ledger.done_mark(folder, number).parent):
                    prepared.mkdir(parents=True, exist_ok=True)
                tasks.submit(run_command, number, *command)
            if not tasks:
                break
            for number, error in tasks.ended():
                if error:
                    _record(own, "failed", number, error=cause(error))
                    print(f"Command {number} {text.printable(cause(error))}")
    if not own.stopping:
        _conclude(own, Ledger(folder, folder.history()))


def _conclude(own: Session, after: Ledger) -> None:
    counts = after.counts()
    print(after.tally())
    # The workers may hear of the clean stop before the driver does.
    if left := counts["pending"] + counts["running"]:
        own.interrupt(f"{text.count(left, 'command')} did not finish")
    elif counts["failed"]:
        failed = text.count(counts["failed"], "failed command")
        fail(own, f"{failed} of {after.size:,}; 'oarnight resume --failed {own.folder.id}' retries.")
