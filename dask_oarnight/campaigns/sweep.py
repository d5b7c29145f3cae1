"""A sweep at night: the driver, and the task that runs one command."""

import json
import os
import threading
from functools import cache, partial
from itertools import islice

from distributed import Client

from dask_oarnight import text
from dask_oarnight.campaigns.driving import Tasks, cause, fail
from dask_oarnight.campaigns.execution import Execution, own_node, own_session
from dask_oarnight.campaigns.ledger import Ledger
from dask_oarnight.night.context import Session
from dask_oarnight.runs import campaign_files, files
from dask_oarnight.runs.campaign_files import CommandEvent, GivenUp, TryEnded, TryStarted
from dask_oarnight.runs.history import History
from dask_oarnight.runs.journal import Journal

# The scheduler holds only the next commands, so its memory does not grow with the sweep.
_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_CORE = 200, 8

_writing = threading.Lock()
_journals: dict[int, Journal] = {}


def _record(own: Session, event: CommandEvent) -> None:
    with _writing:
        if os.getpid() not in _journals:
            _journals[os.getpid()] = Journal(
                campaign_files.journals(own.folder), f"{own.attempt}-{files.HOST}"
            )
        _journals[os.getpid()].append(vars(event))


@cache
def _history(own: Session) -> History:
    return own.folder.history()


def run_command(number: int, uid: str, line: str, round_: int) -> None:
    own, node = own_session(), own_node()
    mark, output = (
        campaign_files.done_mark(own.folder, number),
        campaign_files.command_output(own.folder, number),
    )
    ended = partial(TryEnded, attempt=own.attempt, number=number)
    # Dask runs a task again if its worker died with the result.
    if os.path.islink(mark):
        done = json.loads(os.readlink(mark))
        earlier = done.get("attempt", own.attempt)
        if earlier == own.attempt or not _history(own).attempt(earlier).has_lost_files(done["node"]):
            _record(own, ended(event="done", **done))
            return
        mark.unlink()
    execution = Execution(strays=True)
    if execution.too_late:
        return
    _record(own, TryStarted(attempt=own.attempt, number=number, node=node))
    shell = own.folder.request.shebang[2:].split()
    outcome = execution.run(
        [*shell, "-c", "--", line], output, {"OARNIGHT_UID": uid, "OARNIGHT_REPEAT": str(round_)}
    )
    code, duration = outcome.exit_code, outcome.duration
    if outcome.stopped:
        _record(own, ended(event="stopped", node=node, duration=duration))
    elif code:
        _record(own, ended(event="erred", node=node, exit_code=code, duration=duration))
        raise outcome.failure(output)
    else:
        # A link is on the file server, whole, when the call returns; and any node finds it in one look-up.
        done = {"attempt": own.attempt, "node": node, "exit_code": code, "duration": duration}
        files.first_to_mark(mark, json.dumps(done))
        _record(own, ended(event="done", **done))


def drive() -> None:
    own = own_session()
    folder = own.folder
    campaign_files.journals(folder).mkdir(exist_ok=True)
    before = Ledger(folder, folder.history())
    print(before.tally())
    pending = (entry for entry in before.commands() if before.state(entry[0]) == "pending")
    cores = sum(cores for cores, _ in own.plan.nodes.values())
    in_flight = max(_LEAST_IN_FLIGHT, _IN_FLIGHT_PER_CORE * cores)
    repeat = folder.campaign / "repeat"
    round_size = before.size // int(repeat.read_text() if repeat.exists() else 1)
    prepared = None
    with Client() as client:
        tasks = Tasks(own, client, "command")
        tasks.announce(before.counts()["pending"])
        while not own.stopping:
            for number, command in islice(pending, in_flight - len(tasks)):
                marks = campaign_files.done_mark(folder, number).parent
                if marks != prepared:
                    marks.mkdir(parents=True, exist_ok=True)
                    prepared = marks
                tasks.submit(run_command, number, *command, (number - 1) // round_size + 1)
            if not tasks:
                break
            for number, error in tasks.ended():
                if error:
                    _record(own, GivenUp(attempt=own.attempt, number=number, error=cause(error)))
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
