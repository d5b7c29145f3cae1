"""What a batch system must offer."""

import logging
import math
import os
import pwd
import re
import shlex
import signal
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import tzinfo
from pathlib import Path
from typing import Literal

from dask_oarnight.errors import BackendDown, BadInput, NoRoom, Refused
from dask_oarnight.options.request import Request
from dask_oarnight.planning.calendar import Period
from dask_oarnight.planning.slots import Availability
from dask_oarnight.runs.states import Status

logger = logging.getLogger("dask_oarnight")

# What the supervisor makes of a signal: the end is near, or the user cancels.
WARNING_SIGNAL, CANCEL_SIGNAL = signal.SIGUSR2, signal.SIGUSR1
# How long a batch command may take. A submission may wait for the scheduler, and gets five times that.
COMMAND_TIMEOUT: float = 60
SUBMISSION_PATIENCE = 5

Phase = Literal["waiting", "running", "ended", "unknown"]
StopCause = Literal["deleted", "pre-empted", "node failed"]
# Changes to an environment. None removes a variable.
Variables = dict[str, str | None]


class Busy(NoRoom):
    """The batch system has no room then. It may say when it would."""

    def __init__(self, message: str, could_start: int | None = None) -> None:
        super().__init__(message)
        self.could_start = could_start


class CommandTimeout(BackendDown):
    """A batch command hung. Its siblings would too."""


class Unreadable(BackendDown):
    """A batch command printed what we cannot read. The message quotes it."""

    def __init__(self, command: str, output: str) -> None:
        quoted = f"printed {output.strip()[:300]!r}" if output.strip() else "printed nothing"
        super().__init__(f"{command} {quoted}, which dask-oarnight cannot read.")


class NotSent(BackendDown):
    """A submission failed before the batch system heard of it, so there is no job to look for."""


class OverLimit(Refused):
    """The site will take the job later: the user holds too many, or it is too far ahead."""


class TooManyReservations(OverLimit):
    """It would take the job if the user gave another reservation up."""


@dataclass(frozen=True)
class Window:
    """When a job is to run, and on how many nodes."""

    start: int
    end: int
    # One number per cluster of the request, or a single one.
    sizes: tuple[int, ...]
    # "reserve", "batch" or "besteffort".
    booking: str
    # For a job that is not reserved: the moment by which it must have ended, if any.
    deadline: int | None = None
    # And the moment by which it must have started.
    last_start: int | None = None
    # Whether the site's own rule for night jobs describes this window.
    site_night: bool = False
    excluded: tuple[str, ...] = ()
    # How it was fitted to the site's limits, for the receipt.
    notes: tuple[str, ...] = ()

    @property
    def nodes(self) -> int:
        return sum(self.sizes)

    @property
    def walltime(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Submission:
    """All that a batch system needs for one job."""

    name: str
    command: Sequence[str]
    request: Request
    window: Window
    log: Path
    # A command for the batch system to run when the job ends, with the job's id, its name and a tag.
    hook: Sequence[str] | None = None
    mail: str | None = None
    # What the site has refused, by the back end's own names.
    avoided: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Fallback:
    """A plainer submission to try after a refusal, and what the user should know if it is accepted."""

    submission: Submission
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Job:
    """What the batch system says of a job. It has "ended" only if the batch system says so."""

    id: str
    name: str | None
    phase: Phase
    start: int | None = None
    end: int | None = None
    is_reservation: bool = False
    # For a job that has ended: what that means if its supervisor left no word.
    status: Status = Status.INTERRUPTED
    # How it ended; or why it waits, if that is news.
    reason: str = ""
    # It ended because its deadline came before its start.
    found_no_room: bool = False

    @classmethod
    def unlisted(cls, job_id: str) -> "Job":
        """An answer left the job out, which a failing server does too."""
        return cls(job_id, None, "unknown")

    @classmethod
    def forgotten(cls, job_id: str, title: str) -> "Job":
        """The batch system says that it has no such job."""
        return cls(job_id, None, "ended", reason=f"{title} no longer knows job {job_id}.")


@dataclass(frozen=True)
class Node:
    """One node of a running job, and what the job has of it."""

    name: str
    cores: int
    memory: int | None = None


@dataclass(frozen=True)
class Allocation:
    """What a running job was granted."""

    job_id: str
    nodes: Sequence[Node]
    # The node that runs the supervisor.
    here: str
    # None where only the booking tells.
    end: float | None
    details: Mapping[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class HeldJob:
    """A running job of the user's that we did not book."""

    id: str
    # The first is to run the supervisor.
    hosts: tuple[str, ...]
    end: float
    # On each host, where the job's own variables will not tell.
    cores: tuple[int, ...] = ()


class InsideJob(ABC):
    """What a running job asks of its batch system."""

    name: str
    title: str
    # Whether the nodes are hosts of their own, rather than parts of this machine.
    real_nodes = True
    # How many seconds too early the warning of the job's end may come.
    warning_earliness = 5
    # What ``ask_to_stop`` sends.
    cancel_signal = CANCEL_SIGNAL
    # How many seconds after its SIGTERM it kills a job, as a rule.
    kill_delay = math.inf

    @abstractmethod
    def allocation(self) -> Allocation:
        """What the job was granted."""

    @abstractmethod
    def on_node(self, node: str, command: Sequence[str], request: Request) -> list[str]:
        """The command line that runs ``command`` on another of its nodes."""

    def runs_on_frontend(self, request: Request) -> bool:
        """Whether the job's command runs there, and the nodes are the user's alone to enter."""
        return False

    def for_the_script(self) -> Variables:
        """So that the script's launchers see the job as a hand-written one's would."""
        return {}

    def for_tasks(self, node: str, cores: int, scratch: Path) -> Variables:
        """So that a task's launchers stay on its node, with that many cores."""
        return {}

    def is_node_fault(self, status: int, output: str) -> bool:
        """Whether a command from ``on_node`` failed because of that node, and not because of us."""
        return False

    def why_stopped(self, job_id: str) -> StopCause | None:
        """After a SIGTERM before the job's end. Never raises."""
        return None

    def end_of_grace(self) -> float:
        """Of a job that is being pre-empted: when it will be killed, or 0. Never raises."""
        return 0


class Backend(InsideJob):
    """A batch system, with what booking and tracking ask of it."""

    # Whether it takes advance reservations from users.
    reserves = True
    # Whether the hook is a second job, which follows the first, rather than a service of the submitting host.
    hook_is_a_job = False
    # Whether sites let a job submit another, as a rule.
    nodes_submit = False
    # Whether what a command of ``into_job`` leaves running is killed as that command returns.
    ends_what_is_left = True
    # The name under which the user's configuration knows this site.
    named_site: str | None = None
    # A job of the user's that is to be withdrawn: ``availability`` counts its nodes as free.
    leaving: str | None = None

    def platform(self) -> str | None:
        """The platform whose usage policy applies here, if we know one."""
        return None

    def site(self) -> str:
        return os.uname().nodename.partition(".")[0]

    def settle(self, request: Request) -> tuple[Request, list[str]]:
        """The request with the site's own defaults filled in, and what the user should know of them."""
        return request, []

    def fit(self, request: Request, window: Window, zone: tzinfo) -> Window:
        """The window within the site's limits. Raises ``Refused`` if the job would be accepted, and never start."""
        return window

    def fallbacks(self, refused: Submission, refusal: Refused) -> Iterable[Fallback]:
        """What to try instead, best first, where the site may have refused something that we added."""
        return ()

    def accepts_later(self, refused: Submission, refusal: Refused) -> bool:
        """Whether the site refused only to hold the job until its window opens."""
        return False

    def has_foreign_nodes(self) -> bool:
        """After ``settle``: whether the nodes are known to have another architecture than this host."""
        return False

    def moves_job(self, request: Request) -> bool | None:
        """Whether the site is to move the job to a later night if it finds no room. None if the user has not said."""
        return None

    def visible_jobs(self) -> list[Job]:
        """As many jobs as we may see, anyone's: a test of our reading of this site's answers."""
        return self.own_jobs()

    def forget(self, job_id: str) -> None:
        """Drop whatever the back end itself keeps about a job that has ended."""

    def attach_hook(self, submission: Submission, job_id: str) -> None:
        """Where the hook is a job: queue it behind the one just submitted."""

    def drop_hook(self, job_name: str) -> None:
        """Where the hook is a job: withdraw it, unless it has started."""

    def in_job(self) -> bool:
        """Where the hook is a job: whether this process is part of one."""
        return False

    def held_job(self, job_id: str) -> HeldJob:
        """Raises ``Refused`` unless the job is the user's, is running, and can be entered."""
        raise Refused(
            f"job needs the commands of OAR or Slurm, and the back end is {self.name}. Leave it out."
        )

    def into_job(self, job: HeldJob, command: Sequence[str]) -> list[str]:
        """The command line that runs ``command`` on that job's first host, as if it were the job's own script."""
        raise NotImplementedError

    @abstractmethod
    def check(self, request: Request) -> list[str]:
        """Refuse what this batch system cannot honour, and return what the user should know."""

    @abstractmethod
    def availability(self, request: Request, period: Period, excluded: Collection[str]) -> Availability:
        """The hosts that match the request and their bookings. Raises ``BackendDown`` if it cannot tell."""

    @abstractmethod
    def header(self, submission: Submission) -> str:
        """The options of the submission, for people to read."""

    @abstractmethod
    def submit(self, submission: Submission) -> str:
        """The id of the accepted job. Raises ``Refused`` with the batch system's own words."""

    @abstractmethod
    def query(self, job_ids: Collection[str]) -> dict[str, Job]:
        """An answer for each job. Raises ``BackendDown`` if a command fails, or cannot be read."""

    @abstractmethod
    def identity(self) -> str:
        """Names the cluster alike on all its hosts, and unlike any other. Raises ``BackendDown``."""

    @abstractmethod
    def own_jobs(self) -> list[Job]:
        """The user's jobs that have not ended."""

    @abstractmethod
    def cancel(self, job_id: str) -> None:
        """Kill or withdraw the job. One that has already ended is no error."""

    @abstractmethod
    def ask_to_stop(self, job_id: str) -> bool:
        """Send ``cancel_signal`` to the running job's supervisor, and say whether that worked."""

    @abstractmethod
    def hook_problem(self, hook: Sequence[str]) -> str | None:
        """Why the batch system could not run that command on this host."""

    @abstractmethod
    def version(self) -> str: ...


def hook_name(job_name: str) -> str:
    """Where the hook is a job: its name."""
    return f"after.{job_name}"


def user_name() -> str:
    return pwd.getpwuid(os.getuid()).pw_name


def booked_cores(request: Request) -> int | None:
    return request.job_cpu or request.cores


def refuse_job_mem(request: Request, title: str) -> None:
    if request.job_mem:
        raise Refused(f"{title} cannot honour job_mem, which is for Slurm. Use memory.")


def clock_seconds(walltime: object) -> int:
    """From seconds or ``H:M:S``."""
    return sum(int(part) * 60**power for power, part in enumerate(reversed(str(walltime or 0).split(":"))))


def split_directives(directives: Iterable[str], prefix: str) -> list[tuple[str, ...]]:
    """``job_extra_directives`` as options, each with its value if it has one."""
    options: list[tuple[str, ...]] = []
    for directive in directives:
        takes_value = False
        for word in shlex.split(directive.removeprefix(prefix)):
            if match := re.fullmatch(r"(--[\w-]+)(?:=(.*))?|(-[\w-])(.+)?", word, re.DOTALL):
                options.append(tuple(part for part in match.groups() if part is not None))
                takes_value = len(options[-1]) == 1
            elif takes_value:
                options[-1], takes_value = (*options[-1], word), False
            else:
                # It would be taken for the job's command, and ours dropped without a word.
                raise BadInput(
                    f"job_extra_directives: {word!r} in {directive!r} belongs to no option. Quote it."
                )
    return options


def with_absolute_paths(request: Request, prefix: str, names: Collection[str]) -> Request:
    """Our jobs start in the root folder, and those options of ``job_extra_directives`` mean the user's."""

    def anchored(option: tuple[str, ...]) -> tuple[str, ...]:
        if option[0] not in names or len(option) < 2 or re.match(r"[\w.-]+:/", option[1]):
            return option
        path = os.path.abspath(os.path.expanduser(option[1]))
        if "%" not in (folder := os.path.dirname(path)) and not os.path.isdir(folder):
            raise BadInput(f"job_extra_directives: {option[0]} needs the folder {folder}. Create it first.")
        return option[0], path

    def rewritten(directive: str) -> str:
        if not any(word.startswith(tuple(names)) for word in directive.split()):
            return directive
        return shlex.join(
            word for option in split_directives([directive], prefix) for word in anchored(option)
        )

    return replace(request, job_extra_directives=tuple(map(rewritten, request.job_extra_directives)))


def apply(changes: Variables, environment: MutableMapping[str, str]) -> None:
    for name, value in changes.items():
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value


@contextmanager
def reading(command: str, output: object) -> Iterator[None]:
    """Around a parser: whatever surprises it becomes an error that quotes the answer."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise Unreadable(command, str(output)) from None


def call(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    patience: float = 1,
    given: str | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run a batch command, for ``patience`` times the usual time-out at most."""
    timeout = COMMAND_TIMEOUT * patience
    logger.debug("$ %s", shlex.join(command))
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL if given is None else subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        )
        output, errors = process.communicate(given, timeout)
    except OSError as error:
        raise NotSent(f"Cannot run {command[0]}: {error.strerror}. Is this the frontend?") from None
    except subprocess.TimeoutExpired:
        with suppress(PermissionError):  # OAR's commands are setuid, and can only be abandoned.
            process.kill()
        raise CommandTimeout(f"{command[0]} gave no answer in {timeout:.0f} s. Try again later.") from None
    logger.debug("%s[exit %d]", (output + errors)[:20_000], process.returncode)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)
