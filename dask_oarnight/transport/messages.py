"""Every message between the night's processes. Each is one line of JSON: its ``op``, then its fields.

A link to the supervisor opens with a greeting or a question. An upgrade can come in the middle of a night, and
``oarnight dashboard`` may be newer than the job, so ops and fields keep their names.
"""

import json
from dataclasses import dataclass, field
from typing import ClassVar, TypedDict

from dask_oarnight.runs import typed_json
from dask_oarnight.runs.events import Trouble

# By a worker's name: its threads, and its memory in bytes.
WorkerSizes = dict[str, tuple[int, int]]

_KINDS: dict[str, type["Message"]] = {}


class DashboardAddress(TypedDict, total=False):
    """A port on the control node's loopback, and a path with the token. Empty if the dashboard is off."""

    port: int
    path: str


@dataclass
class Message:
    """The base of all. By itself it stands for a kind that a later release has added, which is ignored."""

    op: ClassVar[str]

    def __init_subclass__(cls, op: str | None = None) -> None:
        if op:
            cls.op, _KINDS[op] = op, cls

    def to_json(self) -> dict[str, object]:
        return {"op": self.op, **vars(self)}

    def encode(self) -> bytes:
        return json.dumps(self.to_json(), default=vars).encode() + b"\n"


def decode(line: bytes, expected: type["Answer"] | None = None) -> Message:
    """All answers share an op, so the asker says which it expects. Raises ``ValueError`` if the line is cut."""
    fields = json.loads(line)
    return typed_json.load(expected or _KINDS.get(fields["op"], Message), fields)


# Greetings, after which the link stays open.


@dataclass
class AgentGreeting(Message, op="agent"):
    """This is the agent of that node."""

    node: str


@dataclass
class SchedulerGreeting(Message, op="scheduler"):
    """This is the scheduler, and it is listening."""

    dashboard: DashboardAddress


class ListenerGreeting(Message, op="listener"):
    """This process wants to hear of the clean stop."""


class DashboardGreeting(Message, op="dashboard"):
    """The rest of this link is raw bytes, to and from the dashboard."""


# Questions, from the script, a task or the owner. The link closes after the answer.


class Answer(Message, op="answer"):
    """The question has been dealt with."""


@dataclass
class AddNote(Message, op="note"):
    """A warning for the run's status. Agents and the scheduler send it on their own links too."""

    text: str


@dataclass
class OutOfMemory(Message, op="memory"):
    """Something was killed, or else replaced, for its memory. Agents and the scheduler send it too."""

    text: str
    is_kill: bool = True


@dataclass
class ScriptFailed(Message, op="failed"):
    """The error of a rank; or the script's, if it could not be written in the run's folder."""

    summary: str
    traceback: str
    rank: int | None = None


@dataclass
class Warned(Message, op="warned"):
    """This process got that signal. Agents send it on their own links, and get no answer."""

    number: int
    # Otherwise it counts only if the job has been warned in another way too.
    is_for_the_job: bool


@dataclass
class Spared(Answer):
    """The answer to ``Warned``: whether the process is to live on, through the clean stop."""

    spared: bool = False


@dataclass
class Interrupt(Message, op="interrupt"):
    """Begin the clean stop."""

    reason: str


@dataclass
class Scale(Message, op="scale"):
    """Keep these workers up, or all if None. With ``enforce``, also stop the others."""

    names: list[str] | None
    enforce: bool


class AskStopping(Message, op="stopping"):
    """Has the clean stop begun?"""


@dataclass
class Stopping(Answer):
    """The answer to ``AskStopping``."""

    stopping: bool = False


class AskRoster(Message, op="roster"):
    """Which workers are there? It is answered once the nodes are at work."""


@dataclass
class Roster(Answer):
    """The answer to ``AskRoster``."""

    # All that the usable nodes offer, and whether the script has asked for fewer.
    workers: WorkerSizes = field(default_factory=dict)
    scaled: bool = False
    # How many have joined the scheduler, and how many are worth waiting for.
    connected: int = 0
    expected: int = 0
    dashboard: DashboardAddress = field(default_factory=lambda: DashboardAddress())
    # The usable nodes that have passed their checks.
    nodes: list[str] = field(default_factory=list)


# Between an agent and the supervisor.


@dataclass
class Offer(Message, op="offer"):
    """The node has passed its checks, and can run these workers. Sent again if one is given up."""

    workers: WorkerSizes
    has_fast_network: bool
    # That of the plan which the agent follows.
    restarts: int = 0
    # For ranks: where they can meet on this node.
    meeting_point: tuple[str, int] | None = None


@dataclass
class StartRanks(Message, op="start_ranks"):
    """To an agent: start its ranks. ``position`` is the node's among those of the group."""

    position: int
    nodes: int
    meeting_point: tuple[str, int]


@dataclass
class SignalRanks(Message, op="signal_ranks"):
    """To an agent: send that signal to its ranks, and to all that they have started."""

    number: int


@dataclass
class RankEnded(Message, op="rank_ended"):
    """``killed`` is set if it was for lack of memory."""

    rank: int
    code: int
    last_lines: str
    killed: str | None


@dataclass
class NodeTrouble(Message, op="trouble"):
    """The node can run no worker."""

    trouble: Trouble
    reason: str


@dataclass
class KeepWorkers(Message, op="workers"):
    """To an agent: keep these up, on the fast network or not. With ``enforce``, also stop the others."""

    names: list[str]
    enforce: bool
    fast: bool


class Finish(Message, op="finish"):
    """To an agent: stop the workers, bring the files home, and exit."""


@dataclass
class FilesHome(Message, op="staged"):
    """The node's files are home, but for the ``failure``. These patterns of ``stage_out`` matched none."""

    unmatched: list[str]
    failure: str = ""


@dataclass
class Renew(Message, op="renew"):
    """To an agent: stop the workers, follow the new plan, and offer again. With ``restage``, stage_in changed."""

    restarts: int
    restage: bool


# Hangs and faults: between the agents and the scheduler, by way of the supervisor.


class Active(Message, op="active"):
    """On this node, a task has begun or ended, or something has computed, read, written or printed."""


class AskTasks(Message, op="ask_tasks"):
    """To an agent: which tasks are running?"""


@dataclass
class RunningTask:
    """A task, as its node's agent sees it."""

    label: str
    worker: str
    seconds: float
    stack: str | None


@dataclass
class RunningTasks(Message, op="tasks"):
    """The reply to ``AskTasks``."""

    tasks: list[RunningTask]


@dataclass
class Overdue(Message, op="overdue"):
    """To the scheduler: these tasks of one worker have passed ``task_timeout``."""

    worker: str
    pid: int
    tasks: list[RunningTask]


@dataclass
class KillWorker(Message, op="kill"):
    """To an agent: the scheduler has let go of that worker. Kill it, and start another."""

    worker: str
    pid: int


@dataclass
class Relieve(Message, op="relieve"):
    """To an agent: start a second worker of that name, and keep the first."""

    worker: str


@dataclass
class Relieved(Message, op="relieved"):
    """To an agent: the first worker of that name may go."""

    worker: str


@dataclass
class CheckNode(Message, op="check"):
    """To an agent: a task has failed there, so check the node again."""

    node: str


@dataclass
class NodeChecked(Message, op="checked"):
    """The reply to ``CheckNode``. ``problem`` is empty if the node passed."""

    node: str
    problem: str


@dataclass
class Unplaceable(Message, op="unplaceable"):
    """No worker can take some tasks. The text names them."""

    text: str


# Between the scheduler and the supervisor.


@dataclass
class WorkerJoined(Message, op="joined"):
    """The worker of that name takes tasks."""

    worker: str


@dataclass
class WorkerLeft(Message, op="left"):
    """The worker of that name is gone."""

    worker: str | None


@dataclass
class NodeFaulty(Message, op="faulty"):
    """Tasks fail on that node and succeed elsewhere. Its results are being moved away."""

    node: str
    reason: str


@dataclass
class NodeRetired(Message, op="retired"):
    """The faulty node's results have been moved, so its workers may be stopped."""

    node: str


@dataclass
class DropNode(Message, op="drop"):
    """To the scheduler: that node is lost, so forget its workers."""

    node: str


@dataclass
class AwaitTasks(Message, op="await"):
    """To the scheduler: the script has ended well. Reply once the tasks of ``fire_and_forget`` have too."""

    # A script that leaves for the clean stop has not forgotten its tasks.
    is_stopping: bool


class TasksEnded(Message, op="ended"):
    """The reply to ``AwaitTasks``."""


class Flush(Message, op="flush"):
    """To the scheduler: write the last figures."""


class Flushed(Message, op="flushed"):
    """The last figures are written."""


# The clean stop: between the supervisor and each listener, or the scheduler on behalf of the workers.


@dataclass
class Stop(Message, op="stop"):
    """Start no more tasks, run the callbacks, and give running tasks ``patience`` seconds to finish."""

    patience: float


@dataclass
class Heard(Message, op="heard"):
    """That many ``on_interrupt`` callbacks have been started."""

    callbacks: int


class Drained(Message, op="drained"):
    """There is nothing more to save."""


# From the scheduler to each worker, over Dask's own connections.


class StopTasks(Message, op="oarnight_stop"):
    """Start no more tasks, and start the callbacks. The reply is their number."""


@dataclass
class DrainTasks(Message, op="oarnight_drain"):
    """Reply once the running tasks have ended, or after ``patience`` seconds if none was called back."""

    patience: float


class CountReused(Message, op="oarnight_reused"):
    """The reply is the number of saved results that the worker has reused."""


@dataclass
class HasPath(Message, op="oarnight_path"):
    """The reply is whether the worker has that file, or a program of that name."""

    path: str
