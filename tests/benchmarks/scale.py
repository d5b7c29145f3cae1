"""The real supervisor with 500 simulated nodes, some slow and some dead.

A simulated agent speaks the real protocol over TLS, and has no Dask worker; so does the scheduler.
"""

import asyncio
import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import psutil

from dask_oarnight.backends.base import Allocation, Node
from dask_oarnight.backends.local import LocalBackend
from dask_oarnight.booking import creation
from dask_oarnight.freezing.program import Program
from dask_oarnight.night.common.plan import Plan
from dask_oarnight.night.supervisor import lifecycle, server
from dask_oarnight.options import config
from dask_oarnight.runs import events
from dask_oarnight.runs.folder import RunFolder
from dask_oarnight.runs.paths import StatePaths
from dask_oarnight.runs.record import RunRecord
from dask_oarnight.transport import messages
from dask_oarnight.transport.link import Link

NODES = [f"sim-{number}" for number in range(500)]
WORKERS = 32
DEAD, SLOW = NODES[5::50], NODES[7::50]
SLOW_START = server.STRAGGLER_WAIT + 10
SCRIPT = """
import time
from dask_oarnight.night.context import session

print(session().roster().connected, time.time())
while session().roster().connected < {expected}:
    time.sleep(1)
time.sleep(20)
"""


class Simulated(LocalBackend):
    real_nodes = True

    def allocation(self):
        return Allocation("1", [Node(name, WORKERS) for name in NODES], NODES[0], None)

    def on_node(self, node, command, request):
        """A process that stands for oarsh, and ends with the simulator."""
        return ["false"] if node in DEAD else ["cat", os.environ["SIMULATOR_PIPE"]]


class Supervisor(lifecycle.Supervisor):
    def _python(self, role, *arguments, flags=None):
        real = role == "script"
        return super()._python(role, flags=flags) if real else self._backend.on_node("", [], None)


async def simulate(folder, ready):
    while not (folder.attempt(1) / "plan.json").exists():
        await asyncio.sleep(0.01)
    address = Plan.read(folder, 1).supervisor
    scheduler = await Link.open(address, folder.certificate)
    scheduler.send(messages.SchedulerGreeting({}))

    async def agent(node):
        await asyncio.sleep(SLOW_START * (node in SLOW))
        link = await Link.open(address, folder.certificate)
        link.send(messages.AgentGreeting(node))
        workers = {f"{node}-{index}": (1, 2**30) for index in range(WORKERS)}
        link.send(messages.Offer(workers, has_fast_network=False))
        async for message in link:
            if isinstance(message, messages.Finish):
                break
            for name in message.names:
                scheduler.send(messages.WorkerJoined(name))
            ready[node] = time.time()
        link.writer.close()

    agents = asyncio.gather(*(agent(node) for node in NODES if node not in DEAD))
    for order, reply in ((messages.AwaitTasks, messages.TasksEnded), (messages.Flush, messages.Flushed)):
        while not isinstance(await scheduler.receive(), order):
            pass
        scheduler.send(reply())
    await agents


async def measure(folder, pipe):
    began, ready, descriptors = time.time(), {}, 0
    child = await asyncio.create_subprocess_exec(sys.executable, "-m", "benchmarks.scale", str(folder))
    process, nodes = psutil.Process(child.pid), asyncio.create_task(simulate(folder, ready))
    while not nodes.done():
        descriptors, memory = max(descriptors, process.num_fds()), process.memory_info().rss
        await asyncio.sleep(0.2)
    os.close(pipe)
    await child.wait()
    prompt = max(moment for node, moment in ready.items() if node not in SLOW)
    connected, released = (folder.logs(1) / "script.log").read_text().split()
    written = [
        path.stat().st_size for path in folder.path.rglob("*") if path.is_file() and "code" not in path.parts
    ]
    assert (folder.history().status, len(folder.history().current.node_troubles)) == ("COMPLETED", len(DEAD))
    print(f"{len(ready) - len(SLOW)} prompt nodes at work after {prompt - began:.1f} s")
    print(f"The script went on after {float(released) - began:.1f} s, with {connected} workers")
    print(f"Supervisor: {descriptors} descriptors, {memory / 1e6:.0f} MB")
    print(f"Shared home: {len(written)} files, {sum(written) / 1e6:.1f} MB")


def main():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (script := directory / "project/script.py").parent.mkdir()
        script.write_text(SCRIPT.format(expected=(len(NODES) - len(DEAD)) * WORKERS))
        request = config.resolve({"backend": "local", "state_directory": name}).request
        labels = dict.fromkeys(("id", "name", "experiment", "site"), "scale")
        record = RunRecord(**labels, created=time.time(), max_attempts=1, backend="local", timezone=None)
        folder, _ = creation.create(StatePaths(directory), record, request, Program.of_script(script), {})
        folder.logs(1).mkdir(parents=True)
        window = {"start": time.time(), "end": time.time() + 3600, "nodes": len(NODES), "booking": "reserve"}
        folder.journal("day").record(events.Booked(attempt=1, job_id="1", job_name="scale", **window))
        os.mkfifo(pipe := directory / "pipe")
        os.environ.update(SIMULATOR_PIPE=str(pipe), OARNIGHT_DIRECTORY=name)
        asyncio.run(measure(folder, os.open(pipe, os.O_RDWR)))


async def supervise(folder):
    # The limit that most systems give a process.
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    backend = Simulated(folder.state_directory)
    await Supervisor(folder, 1, backend, backend.allocation()).run(spare=[])
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(supervise(RunFolder(sys.argv[1]))) if sys.argv[1:] else main()
