"""Twenty minutes of tasks on real OAR, with each process's memory, beside plain Dask doing the same. Needs root."""

import sys

from benchmarks.launch import MEASURE
from support.oar import OarTestbed

SCRIPT = """
    import dask, itertools, json, subprocess, time
    from distributed import Client
    from dask_oarnight import checkpointed, current_run
    from measure import *

    def work(number):
        return os.urandom(10_000) if number % 100 else 1 / 0

    def total(batch, sizes):
        return sum(sizes)

    def run_batch(client, batch, total):
        blocks = client.map(work, range(batch * 200, (batch + 1) * 200))
        sizes = client.gather(client.map(len, blocks), errors="skip")
        assert client.submit(total, batch, sizes).result() == 198 * 10_000

    def sample(client):
        def own():
            return footprint(os.getpid())

        def largest(**options):
            return max(client.run(own, **options).values(), key=lambda seen: seen["memory"])

        return {"scheduler": client.run_on_scheduler(own), "agent": largest(nanny=True), "worker": largest()}

    ours = Client()
    del os.environ["DASK_SCHEDULER_ADDRESS"], os.environ["DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER"]
    dask.config.refresh()
    for role in ("scheduler", "worker --nworkers 2 --nthreads 1"):
        command = f"dask {role} --scheduler-file plain.json --no-dashboard"
        subprocess.Popen(command.split(), env=os.environ | {"PYTHONPATH": os.getcwd()}, stderr=subprocess.DEVNULL)
    plain = Client(scheduler_file="plain.json", set_as_default=False)
    plain.wait_for_workers(2)
    assert plain.scheduler.address != ours.scheduler.address

    began, samples = time.time(), []
    for batch in itertools.count():
        run_batch(ours, batch, checkpointed(total))
        run_batch(plain, batch, total)
        if time.time() - began > (len(samples) + 1) * float(sys.argv[1]) * 15:
            logs = sum(path.stat().st_size for path in current_run().checkpoint_directory.parent.glob("attempts/**/*.*"))
            own = {"supervisor": footprint(os.getppid()), **sample(ours)}
            samples.append({"tasks": (batch + 1) * 401, "ours": own, "plain": sample(plain), "logs": logs})
            if len(samples) == 4:
                break
    print(json.dumps(samples))
"""


def main(minutes=20):
    with OarTestbed() as testbed:
        site = testbed.site()
        site.write("measure.py", MEASURE)
        run = site.submit(
            SCRIPT, "--nodes", 2, "--cores", 1, "--walltime", f"{minutes + 10}m", args=[minutes]
        )
        site.finish(run, timeout=(minutes + 10) * 60)
        for quarter, sample in enumerate(site.printed(run), 1):
            print(
                f"{quarter * minutes / 4:g} min, {sample['tasks']:,} tasks each; our logs: {sample['logs'] / 1e6:.1f} MB"
            )
            for role, seen in sample["ours"].items():
                beside = (
                    f"; plain Dask {plain['memory']:.0f} MB" if (plain := sample["plain"].get(role)) else ""
                )
                print(f"  {role}: {seen['memory']:.0f} MB, {seen['descriptors']} descriptors{beside}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
