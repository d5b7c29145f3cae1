"""Twenty minutes of tasks on real OAR, some saved and some failing, with each process's memory. Needs root."""

import sys

from benchmarks.launch import MEASURE
from support.oar import OarTestbed

SCRIPT = """
    import itertools, json, time
    from distributed import Client
    from dask_oarnight import checkpointed, current_run
    from measure import *

    def work(number):
        time.sleep(0.1)
        return os.urandom(10_000) if number % 100 else 1 / 0

    @checkpointed
    def total(batch, sizes):
        return sum(sizes)

    def sample(client, tasks):
        logs = current_run().checkpoint_directory.parent / "attempts"
        return {
            "tasks": tasks,
            "supervisor": footprint(os.getppid()),
            "scheduler": client.run_on_scheduler(lambda: footprint(os.getpid())),
            "agent": max(client.run(lambda: footprint(os.getpid()), nanny=True).values(), key=lambda f: f["memory"]),
            "worker": max(client.run(lambda: footprint(os.getpid())).values(), key=lambda f: f["memory"]),
            "logs": sum(path.stat().st_size for path in logs.rglob("*.*")),
        }

    client, began, samples = Client(), time.time(), []
    for batch in itertools.count():
        blocks = client.map(work, range(batch * 200, (batch + 1) * 200))
        total_size = client.submit(total, batch, client.gather(client.map(len, blocks), errors="skip"))
        assert total_size.result() == 198 * 10_000
        if time.time() - began > (len(samples) + 1) * float(sys.argv[1]) * 15:
            samples.append(sample(client, (batch + 1) * 401))
            if len(samples) == 4:
                break
    print(json.dumps(samples))
"""


def main(minutes=20):
    with OarTestbed() as testbed:
        site = testbed.site()
        site.write("measure.py", MEASURE)
        flags = ["--nodes", 3, "--cluster", "alpha", "--processes", 2, "--walltime", f"{minutes + 10}m"]
        run = site.submit(SCRIPT, *flags, args=[minutes])
        site.finish(run, timeout=(minutes + 10) * 60)
        for quarter, sample in enumerate(site.printed(run), 1):
            processes = (
                f"{role} {sample[role]['memory']:.0f} MB, {sample[role]['descriptors']} descriptors"
                for role in ("supervisor", "scheduler", "agent", "worker")
            )
            print(
                f"{quarter * minutes / 4:.0f} min, {sample['tasks']:,} tasks: {'; '.join(processes)};",
                f"logs and figures {sample['logs'] / 1e6:.1f} MB",
            )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
