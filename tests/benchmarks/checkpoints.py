"""The cost of ``checkpointed`` on 10,000 small tasks, and the time that a resumed run takes to skip them."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.timing import show
from support.site import local_site

SCRIPT = """
    import json, time
    from distributed import Client
    from dask_oarnight import checkpointed, current_run

    def increment(number, batch):
        return number + 1

    client, times = Client(), {"plain": [], "saved": []}

    def cpu_time():
        workers = sum(client.run(time.process_time).values())
        return time.process_time() + client.run_on_scheduler(time.process_time) + workers

    def measure(function, batch):
        cpu, began = cpu_time(), time.perf_counter()
        assert sum(client.gather(client.map(function, range(10_000), batch=batch))) == 50_005_000
        elapsed = time.perf_counter() - began
        while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
            time.sleep(0.1)
        return elapsed, cpu_time() - cpu

    client.gather(client.map(abs, range(1000)))
    for batch in range(5):
        order = [("plain", increment), ("saved", checkpointed(increment))][current_run().attempt - 1 :]
        for name, function in order[:: -1 if batch % 2 else 1]:
            times[name].append(measure(function, batch))
        print(json.dumps(times))
    if current_run().attempt == 1:
        current_run().interrupt("to measure the skipping")
"""


def main():
    with tempfile.TemporaryDirectory() as directory:
        site = local_site(Path(directory))
        run = site.submit(SCRIPT, "--max-attempts", 2, "--walltime", "1h")
        site.finish(run, timeout=3000)
        first, second = site.printed(run, 1), site.printed(run, 2)
    (plain, plain_cpu), (saved, saved_cpu), (skipped, _) = (
        map(statistics.median, zip(*rounds, strict=True))
        for rounds in (first["plain"], first["saved"], second["saved"])
    )
    show("10,000 checkpointed tasks", saved, "plain Dask", plain, "1.05 at most")
    show("The same, in CPU time of all processes", saved_cpu, "plain Dask", plain_cpu)
    show("The same, skipped by the next attempt", skipped, "plain Dask", plain)


if __name__ == "__main__":
    main()
