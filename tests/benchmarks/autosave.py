"""What ``autosave`` costs beside plain Dask, and how much work a SIGKILL makes it repeat.

Name the parts to run, or none for all: redo, overhead, scale, files.
"""

import json
import statistics
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import psutil
from benchmarks.timing import show
from support.site import ROOT, local_site, until

from dask_oarnight.saving.store import records

SIZE, PIECE_SECONDS, KILLED_AT = 60, 0.1, 0.6
PACE = f"""
    import time
    import gate

    def pace(workload, number):
        time.sleep({PIECE_SECONDS})
        gate.tally("done", number)
"""
# It ends with an error, since a run that completes frees its journal.
KILLED = f"""
    import os, sys
    from distributed import Client
    import workloads

    if not os.path.exists("input.zarr"):
        workloads.prepare({SIZE})
    with Client():
        assert getattr(workloads, sys.argv[1])({SIZE}) == workloads.expected({SIZE})
    sys.exit(7)
"""
TIMED = """
    import json, sys, time
    import dask, psutil
    from distributed import Client
    from dask_oarnight import current_run

    def increment(number):
        return number + 1

    def slow(number):
        time.sleep(0.1)
        return sum(len(open(f"inputs/{number * 10 + n}").read()) for n in range(10))

    def open_many(files):
        return sum(len(open(f"inputs/{n}").read()) for n in range(files))

    def on_workers(name):
        return sum(client.run(lambda: int(open("/proc/self/status").read().split(name)[1].split()[0]) * 1024).values())

    def memory():
        return client.run_on_scheduler(lambda: psutil.Process().memory_info().rss)

    def peak():
        import resource
        return client.run_on_scheduler(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)

    def reduction(leaves):
        level = [dask.delayed(increment)(number) for number in range(leaves)]
        while len(level) > 1:
            level = [dask.delayed(sum)(level[start : start + 10]) for start in range(0, len(level), 10)]
        return level[0]

    client, figures = Client(), {}
    client.gather(client.map(abs, range(200)))
    before = memory()
    for name in sys.argv[1:]:
        graph = reduction(int(name) * 9 // 10) if name.isdigit() else None
        began = time.perf_counter()
        if name.startswith("files"):
            at_rest = on_workers("VmRSS:")
            client.submit(open_many, int(name[5:])).result()
            figures["worker"] = on_workers("VmHWM:") - at_rest
        elif graph is None:
            client.gather(client.map(slow, range(200)))
        else:
            graph.compute()
        figures[name] = time.perf_counter() - began
    print(json.dumps(figures | {"memory": peak() - before}))
    if current_run().attempt == 1:
        current_run().interrupt("to measure the resuming")
"""


@contextmanager
def new_site():
    with tempfile.TemporaryDirectory() as directory:
        yield local_site(Path(directory))


def kill_job(folder):
    """All of its processes at once, as at the end of a walltime."""
    processes = psutil.process_iter(["cmdline"])
    (supervisor,) = (p for p in processes if {"supervise", str(folder)} <= set(p.info["cmdline"] or ()))
    for process in (supervisor, *supervisor.children(recursive=True)):
        process.kill()


def redone(workload):
    """The share of the finished task time that ran again: the larger of the tally's figure and the journal's."""
    with new_site() as site:
        site.write("pace.py", PACE)
        site.write("workloads.py", (ROOT / "tests/support/workloads.py").read_text())
        site.run("gfortran", ROOT / "tests/support/simulator.f90", "-o", "simulator")
        run = site.submit(KILLED, "--autosave", "--max-attempts", 2, args=[workload])
        folder = site.folder(run)
        until(lambda: len(site.lines("done")) >= SIZE * KILLED_AT)
        kill_job(folder)
        finished = len(site.lines("done"))
        assert site.finish(run, "FAILED")["exit_code"] == 7
        repeated = sum(count - 1 for count in Counter(site.lines("done")).values())
        (directory,) = folder.all_autosaved()
        first, second = (
            {
                record.identity: record.seconds
                for line in path.read_bytes().splitlines()
                if (record := records._decode(line))
            }
            for path in sorted(directory.glob("*.journal"))
        )
    again = sum(seconds for identity, seconds in first.items() if identity in second)
    return max(repeated / finished, again / sum(first.values())), finished


def redo():
    shuffling = ("groupby", "shuffle")
    for workload in (
        "simulator",
        "to_netcdf",
        "to_zarr",
        "groupby_without_shuffle",
        "to_parquet",
        "tree",
        "mapping",
        "loop",
        "search",
        *shuffling,
    ):
        share, finished = redone(workload)
        target = "35%" if workload in shuffling else "5%"
        print(
            f"{workload}, killed after {finished} of {SIZE}: {share:.1%} done again (target {target}; plain Dask 100%)"
        )


def timed(*names, autosave, attempts=1):
    """The figures of each attempt."""
    with new_site() as site:
        (site.directory / "inputs").mkdir()
        for number in range(max([2000, *(int(name[5:]) for name in names if name.startswith("files"))])):
            (site.directory / f"inputs/{number}").write_text(f"{number:1000}")
        flags = ["--walltime", "1h", "--max-attempts", attempts, *(["--autosave"] if autosave else [])]
        run = site.submit(TIMED, *flags, args=names)
        site.finish(run, "INTERRUPTED" if attempts == 1 else "COMPLETED", timeout=3000)
        figures = [site.printed(run, attempt + 1) for attempt in range(attempts)]
    print(f"  {autosave=} {json.dumps(figures)}", flush=True)
    return figures


def overhead(rounds=3):
    plain, first, second = [], [], []
    for _ in range(rounds):
        plain += timed("slow", "10000", autosave=False)
        saved, resumed = timed("slow", "10000", autosave=True, attempts=2)
        first.append(saved)
        second.append(resumed)

    def median(figures, name):
        return statistics.median(own[name] for own in figures)

    show(
        "Tasks of 100 ms that read ten files",
        median(first, "slow"),
        "plain Dask",
        median(plain, "slow"),
        "1.05 at most",
    )
    show("10,000 empty tasks", median(first, "10000"), "plain Dask", median(plain, "10000"), "1.25 at most")
    show("The same, resumed", median(second, "10000"), "plain Dask", median(plain, "10000"), "0.3 at most")


def scale():
    (small,), (large,) = timed("10000", autosave=True), timed("100000", autosave=True)
    show("100,000 tasks", large["100000"], "10,000", small["10000"], "12 at most")
    print(
        f"Growth of the scheduler's memory: ratio {large['memory'] / small['memory']:.1f} (target 12 at most)"
    )


def many_files():
    (small,), (large,) = timed("files10000", autosave=True), timed("files100000", autosave=True)
    show("A task that opens 100,000 files", large["files100000"], "10,000", small["files10000"], "12 at most")
    print(f"Growth of its worker's memory: ratio {large['worker'] / small['worker']:.1f} (target 12 at most)")


if __name__ == "__main__":
    parts = {"redo": redo, "overhead": overhead, "scale": scale, "files": many_files}
    for part in sys.argv[1:] or parts:
        parts[part]()
