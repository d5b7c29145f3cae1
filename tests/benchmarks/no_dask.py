"""A run with no Dask on real OAR: how soon its program starts, and how quiet its nodes are. Needs root."""

import os
import statistics
import time
from pathlib import Path

import psutil
from benchmarks.timing import show
from support.oar import OarTestbed
from support.site import until

ROUNDS, QUIET_SECONDS = 5, 400
FLAGS = ["--nodes", 3, "--cluster", "alpha", "--walltime", "20m"]
# The job's start is the moment at which OAR wrote its node file.
PROGRAM = """
    now=$(date +%s.%N)
    echo "$now $(stat -c %.9Y "$OAR_NODEFILE")" >times
    [ "$1" = 0 ] || exec sleep "$1"
"""
WITH_DASK = """
    import os, time
    from distributed import Client

    Client().wait_for_workers(12)
    open("times", "w").write(f"{time.time()} {os.stat(os.environ['OAR_NODEFILE']).st_mtime}")
"""


def seconds_by_node(run):
    """The time on a core of the run's processes, which the kernel counts in nanoseconds for each thread."""
    used = {}
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if "dask_oarnight.night" in words and any(run in word for word in words):
            node = os.readlink(f"/proc/{process.pid}/ns/uts")
            threads = Path(f"/proc/{process.pid}/task").glob("*/schedstat")
            used[node] = used.get(node, 0) + sum(int(path.read_text().split()[0]) for path in threads) / 1e9
    return used


def main():
    with OarTestbed() as testbed:
        site = testbed.site()

        def start(source, **options):
            site.finish(site.submit(source, *FLAGS, **options))
            until(lambda: not testbed.live_jobs())
            reached, began = map(float, site.lines("times")[0].split())
            (site.directory / "times").unlink()
            return reached - began

        rounds = [(start(PROGRAM, name="run.sh", args=[0]), start(WITH_DASK)) for _ in range(ROUNDS)]
        without, with_dask = map(statistics.median, zip(*rounds, strict=True))
        show("Job start to the program's first line", without, "to 12 workers", with_dask, "0.4 at most")

        run = site.submit(PROGRAM, *FLAGS, name="run.sh", args=[QUIET_SECONDS + 60])
        site.await_file("times")
        time.sleep(20)
        before = seconds_by_node(run)
        time.sleep(QUIET_SECONDS)
        shares = sorted((used - before[node]) / QUIET_SECONDS for node, used in seconds_by_node(run).items())
        print("Our share of a core on each node:", *(f"{share:.3%}" for share in shares), "(0.1% at most)")
        site.oarnight("cancel", run)


if __name__ == "__main__":
    main()
