"""Reads the output of OpenPBS, PBS Pro, Torque and Moab. Pure functions."""

import json
import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timezone
from typing import Any
from xml.etree import ElementTree

from dask_oarnight.backends.base import Job, Node, OverLimit, StopCause, clock_seconds
from dask_oarnight.backends.queueing import Machine, short_name, words_of
from dask_oarnight.errors import BackendDown, Refused
from dask_oarnight.runs.states import Status

Record = Mapping[str, Any]

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_LEAST_ZONE_SHIFT = 15 * 60
_ENDED, _WAITING = ("F", "X", "C"), ("Q", "W", "H", "T", "M")
_RUNNING = ("R", "E", "B", "S", "U")
_UNREACHABLE = re.compile(
    r"cannot connect|couldn't connect|unable to communicate|timed out|end of file|try again", re.IGNORECASE
)
_OUT_OF_SERVICE = re.compile(r"down|offline|unknown|stale|unresolvable", re.IGNORECASE)
GONE = re.compile(
    r"Unknown Job Id|nonexistent job|has finished|- COMPLETE|invalid job|cannot locate job", re.I
)


def product(result: subprocess.CompletedProcess[str]) -> tuple[str, str] | None:
    """The name and version, from ``qstat --version``. Slurm's and Grid Engine's qstat give neither."""
    if match := re.search(r"^pbs_version = ((?:PBSPro_)?(\d+)\S*)", result.stdout, re.MULTILINE):
        # OpenPBS began at 20, and PBS Pro went from 19 to 2020.
        return "OpenPBS" if 20 <= int(match[2]) < 2000 else "PBS Pro", match[1]
    match = re.search(r"^version: (\S+)", result.stderr + result.stdout, re.MULTILINE | re.IGNORECASE)
    return ("Torque", match[1]) if match and result.returncode == 0 else None


def accepted_job(result: subprocess.CompletedProcess[str], on_node: bool = False) -> str:
    if result.returncode == 0 and (
        ids := re.findall(r"^(?:\w+\.)?\d+(?:\.\S+)?$", result.stdout, re.MULTILINE)
    ):
        return str(ids[-1])
    words = words_of(result)
    # Only the command's own verdict is a refusal. After anything else, the job may exist.
    if result.returncode <= 0 or _UNREACHABLE.search(words) or not re.search(r"qsub|msub|ERROR:", words):
        raise BackendDown(f"{result.args[0]} failed: {words}")
    if on_node and "Bad UID" in words:
        raise OverLimit(f"PBS takes no job from a node ({words}). Run 'oarnight deploy' on the frontend.")
    if re.search(r"would exceed .*limit|Maximum number of jobs", words):
        raise OverLimit(f"PBS refused the job: {words}")
    raise Refused(f"PBS refused the job: {words}")


def _json(output: str) -> Any:
    """Some releases of PBS Pro print the job's variables unescaped. We have no use for them."""
    cleaned = re.sub(r'(?ms)^(\s*)"Variable_List":\s*\{$.*?^\1\}', r'\1"Variable_List":{}', output)
    return json.loads(cleaned, strict=False)


def _element(element: ElementTree.Element) -> Any:
    return {child.tag: _element(child) for child in element} if len(element) else element.text or ""


def _xml(output: str) -> list[Record]:
    """Torque prints one document per id."""
    if output.strip() and "<Data" not in output:
        raise ValueError("it is neither JSON nor XML")
    if output.count("<Data>") != output.count("</Data>"):
        raise ValueError("it is cut short")
    documents = re.findall(r"<Data>.*?</Data>", output, re.DOTALL)
    try:
        return [_element(item) for document in documents for item in ElementTree.fromstring(document)]
    except ElementTree.ParseError as error:
        raise ValueError(str(error)) from None


def job_records(output: str) -> dict[str, Record]:
    """From ``qstat -f``, as JSON or as XML. Raises ``ValueError`` on anything else."""
    if output.lstrip().startswith("{"):
        return dict(_json(output).get("Jobs", {}))
    return {record["Job_Id"]: record for record in _xml(output)}


def _moment(value: object) -> int | None:
    """Torque gives seconds. PBS Pro gives a date on the caller's clock, which we set to UTC."""
    if str(value).isdigit():
        return int(str(value)) or None
    if not (match := re.fullmatch(r"\w+ (\w+) +(\d+) (\d+):(\d+):(\d+) (\d+)", str(value))):
        return None
    day, hour, minute, second, year = map(int, match.groups()[1:])
    month = _MONTHS.index(match[1]) + 1
    return int(datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc).timestamp())


def job(job_id: str, record: Record) -> Job:
    name, state = str(record["Job_Name"]), record["job_state"]
    start = _moment(record.get("stime") or record.get("start_time"))
    if state in _ENDED:
        end = _moment(record.get("obittime") or record.get("comp_time") or record.get("mtime"))
        return Job(job_id, name, "ended", start, end, False, *_verdict(job_id, record))
    if state not in _WAITING and state not in _RUNNING:
        return Job(job_id, name, "unknown", reason=f"Its state, {state!r}, is new to dask-oarnight.")
    if state in _WAITING:
        start = _moment(record.get("estimated", {}).get("start_time") or record.get("Execution_Time"))
    walltime = clock_seconds(record.get("Resource_List", {}).get("walltime"))
    end = start + walltime if start and walltime else None
    if state not in _WAITING:
        return Job(job_id, name, "running", start, end)
    comment = str(record.get("comment", "")).removeprefix("Not Running: ").rstrip(".")
    return Job(job_id, name, "waiting", start, end, reason=comment and f"It waits, and PBS says: {comment}.")


def end_of_running(running: Job, record: Record, now: float) -> float | None:
    """The time that it has used is in no time zone, and tells if its start was printed in another."""
    if not running.start or not running.end:
        return None
    by_use = now - clock_seconds(record.get("resources_used", {}).get("walltime"))
    start = running.start if abs(running.start - by_use) < _LEAST_ZONE_SHIFT else by_use
    return start + running.end - running.start


def is_gone(job_id: str, complaints: str) -> bool:
    """Whether the server says of this very job that it has none such."""
    number = re.compile(rf"\b{re.escape(job_id.partition('.')[0])}\b")
    return any(GONE.search(line) and number.search(line) for line in complaints.splitlines())


def stop_cause(record: Record, user: str) -> StopCause | None:
    """OpenPBS and PBS Pro name the deleter at once. The scheduler is one too, when it pre-empts."""
    comment = record.get("comment", "")
    if f"terminated by {user}@" in comment:
        return "deleted"
    return "pre-empted" if "terminated by Scheduler@" in comment else None


def server_name(output: str) -> str:
    """From ``qstat -B -f``, as JSON or as text."""
    if output.lstrip().startswith("{"):
        (name,) = _json(output)["Server"]
        return str(name)
    return str(re.findall(r"^Server: (\S+)", output, re.MULTILINE)[0])


def _verdict(job_id: str, record: Record) -> tuple[Status, str]:
    # The two products spell the key, and number their own causes, differently.
    is_pro = "Exit_status" in record
    given, comment = record.get("Exit_status", record.get("exit_status")), record.get("comment", "")
    if given is None:
        return Status.CANCELLED, f"Job {job_id} was deleted before it started."
    code = int(given)
    if code == (-29 if is_pro else -11):
        return Status.TIMED_OUT, f"PBS killed job {job_id} at the end of its walltime."
    owner = str(record.get("Job_Owner", "")).partition("@")[0]
    if stop_cause(record, owner) == "deleted" or (not is_pro and code == 256 + 15):
        return Status.CANCELLED, f"Job {job_id} was deleted with qdel."
    if code in (-1, -2):
        return Status.FAILED, f"PBS could not launch job {job_id}."
    if code < 0:
        return Status.INTERRUPTED, f"PBS ended job {job_id} with status {code}. {comment}".strip()
    # PBS adds 256 to a signal's number, and the login shell 128.
    if code > 256 or 128 < code < 160:
        return Status.INTERRUPTED, f"The supervisor of job {job_id} was killed by signal {code % 128}."
    return Status.FAILED, f"Job {job_id} exited with status {code} and left no account."


def moab_job(job_id: str, output: str) -> Job:
    """From ``checkjob``, for a job that Torque does not have: not yet, or no longer."""
    fields = dict(re.findall(r"^(AName|State): +(\S+)", output, re.MULTILINE))
    name, state = fields.get("AName"), fields.get("State")
    if state == "Removed":
        return Job(
            job_id, name, "ended", status=Status.CANCELLED, reason=f"Job {job_id} was removed from Moab."
        )
    if state in ("Completed", "Vacated"):
        return Job(
            job_id, name, "ended", reason=f"Moab lists job {job_id} as {state}, and it left no account."
        )
    if state is None:
        raise ValueError("no state")
    return Job(job_id, name, "running" if state in ("Starting", "Running") else "waiting")


def _bytes(size: object) -> int:
    match = re.fullmatch(r"(\d+)([kmgt]?)b", str(size).lower())
    return int(match[1]) << 10 * ("", "k", "m", "g", "t").index(match[2]) if match else 0


def machines(output: str, queue: str | None) -> list[Machine]:
    """The hosts in service, from ``pbsnodes``. Raises ``ValueError`` if it cannot be read."""
    if not output.lstrip().startswith("{"):
        return [
            Machine(n["name"], int(n["np"]), None, int(n.get("gpus") or 0), _is_idle(n))
            for n in _xml(output)
            if not _OUT_OF_SERVICE.search(n["state"])
        ]
    # A host may be split into several vnodes, one per socket or per GPU.
    hosts = defaultdict(list)
    for name, vnode in _json(output).get("nodes", {}).items():
        if not _OUT_OF_SERVICE.search(vnode["state"]) and (not queue or vnode.get("queue", queue) == queue):
            hosts[vnode["resources_available"].get("host", name)].append(vnode)
    return [_host(name, vnodes) for name, vnodes in hosts.items()]


def _is_idle(node: Record) -> bool:
    return node["state"] == "free" and not node.get("jobs")


def _host(name: str, vnodes: Sequence[Record]) -> Machine:
    shares = [vnode["resources_available"] for vnode in vnodes]
    cores, gpus = (sum(int(share.get(key, 0)) for share in shares) for key in ("ncpus", "ngpus"))
    memory = sum(_bytes(share.get("mem")) for share in shares)
    return Machine(name, cores, memory or None, gpus, all(map(_is_idle, vnodes)))


def granted_nodes(node_file: Sequence[str], record: Record, cores_per_line: int) -> list[Node]:
    """The node file has a line per core on Torque. On PBS Pro it has one per chunk, and the record has the sizes."""
    cores: Counter[str] = Counter()
    memory: Counter[str] = Counter()
    chunks = re.findall(r"\((.*?)\)", record.get("exec_vnode", ""))
    for place, chunk in zip(record.get("exec_host", "").split("+"), chunks, strict=False):
        host = short_name(place.partition("/")[0])
        cores[host] += sum(map(int, re.findall(r":ncpus=(\d+)", chunk)))
        memory[host] += sum(map(_bytes, re.findall(r":mem=(\w+)", chunk)))
    return [
        Node(host, cores[short_name(host)] or lines * cores_per_line, memory[short_name(host)] or None)
        for host, lines in Counter(node_file).items()
    ]
