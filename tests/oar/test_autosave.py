"""Ordinary Dask computations that need three jobs."""

from collections import Counter

from support.site import ROOT, until

from dask_oarnight.saving.store.records import TaskJournal

WORKLOADS = ["to_zarr", "groupby", "to_parquet", "tree", "mapping", "loop", "search"]
# A job has time for two pieces of each workload, however fast the machine is.
PACE = """
    import posix, threading, time
    from distributed import secede
    import gate

    def pace(workload, number):
        # Through os.environ, the result would rest on the attempt's number.
        if number >= 2 * int(posix.environ[b"OARNIGHT_ATTEMPT"]):
            secede()
            threading.Event().wait()
        time.sleep(0.2)  # The work, which is then worth storing.
        gate.tally("done", f"{workload} {number}")
"""
SCRIPT = f"""
    import json, os, shutil, time
    from concurrent.futures import ThreadPoolExecutor
    from distributed import Client
    import workloads

    def has_groupby(dask_scheduler):
        return "weigh" in " ".join(map(str, dask_scheduler.task_prefixes))

    def compute(name):
        # It reads the same files as groupby, and identical tasks are numbered as they arrive.
        while name == "to_parquet" and not client.run_on_scheduler(has_groupby):
            time.sleep(0.1)
        return getattr(workloads, name)(6)

    if not os.path.exists("input.zarr"):
        workloads.prepare(6)
    # While one thread wipes its output, another's graph would count as having looked at it.
    for output in ("output.zarr", "output.parquet"):
        shutil.rmtree(output, ignore_errors=True)
    with Client() as client, ThreadPoolExecutor(7) as threads:
        print(json.dumps(list(threads.map(compute, {WORKLOADS}))))
"""


def test_seven_kinds_of_computation_finish_over_three_jobs_and_repeat_no_work(oar, testbed):
    oar.write("pace.py", PACE)
    oar.write("workloads.py", (ROOT / "tests/support/workloads.py").read_text())
    flags = ["--autosave", "--max-attempts", 3, "--stop-margin", "5s", "--cores", 2, "--processes", 1]
    run = oar.submit(SCRIPT, *flags)
    folder = oar.folder(run)

    def journalled():
        """The pieces of work whose record shows their line in the tally."""
        records = (
            record
            for directory in folder.all_autosaved()
            for record in TaskJournal(directory).read().values()
        )
        return sum('"appended"' in record.dependencies for record in records)

    def account():
        return oar.oarnight("status", run).stdout

    until(lambda: journalled() >= 14, 240, account)
    testbed.as_user("alice", "oardel", "--checkpoint", folder.history().current.job_id)
    until(lambda: journalled() >= 28, 240, account)
    testbed.kill(folder.history().current.hosts[0], "night scheduler")

    status = oar.finish(run, timeout=300)
    assert [attempt["status"] for attempt in status["attempts"]] == [
        "INTERRUPTED",
        "INTERRUPTED",
        "COMPLETED",
    ]
    assert oar.printed(run, attempt=3) == [21_000] * 7
    once = {f"{name} {number}": 1 for name in WORKLOADS for number in range(6)}
    assert Counter(oar.lines("done")) == once, account()
    until(lambda: not folder.all_autosaved())
    testbed.assert_idle()
