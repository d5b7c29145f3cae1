"""A sweep of short commands beside GNU parallel, and the cost of booking a large one.

Both are timed as a user would: from the command's start to its end, with the output and a log of each
command kept. The sweep's time includes booking, starting Dask and writing the morning report.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.timing import command_seconds, interleaved, show

OARNIGHT = [sys.executable, "-m", "dask_oarnight"]


def time_and_memory(*command):
    """Seconds, and the peak of resident memory in MB."""
    began = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode == 0, command
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def running(commands, slots, rounds):
    Path("commands.txt").write_text("sleep 0.1\n" * commands)

    def ours():
        flags = ["--backend", "local", "--reservation", "now", "--walltime", "1h", "--cores", str(slots)]
        took = command_seconds(*OARNIGHT, "sweep", *flags, "--wait", "--file", "commands.txt")
        (run,) = json.loads(subprocess.check_output([*OARNIGHT, "status", "--json", "last"]))
        assert [command["status"] for command in run["commands"]] == ["done"] * commands
        assert not run["warnings"], run["warnings"]
        return took

    def peer():
        flags = ["--jobs", str(slots), "--joblog", "joblog", "--results", "results/{#}"]
        took = command_seconds(
            "parallel", *flags, "::::", "commands.txt", env=os.environ | {"PARALLEL_SHELL": "bash"}
        )
        assert len(Path("joblog").read_text().splitlines()) == commands + 1
        return took

    times = interleaved({"ours": ours, "peer": peer}, rounds)
    show(
        f"{commands:,} commands of 0.1 s on {slots} slots",
        times["ours"],
        "GNU parallel",
        times["peer"],
        "1.1",
    )


def booking(commands):
    flags = ["sweep", "--backend", "local", "--reservation", "+2h", "--walltime", "1h"]
    try:
        for size in (1, commands):
            words = ["--", "python", "train.py", "--seed", f"[0:{size}]", "--out", "{UID}.csv"]
            took, memory = time_and_memory(*OARNIGHT, *flags, *words)
            print(f"Booking a sweep of {size:,}: {took:.2f} s, {memory:.0f} MB")
    finally:
        command_seconds(*OARNIGHT, "cancel", "--all")


def main():
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", type=int, default=2000)
    parser.add_argument("--slots", type=int, default=cores, choices=range(1, cores + 1))
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    if not shutil.which("parallel"):
        sys.exit("This benchmark needs GNU parallel.")
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ.update(XDG_STATE_HOME=f"{directory}/state", DASK_CONFIG=f"{directory}/config")
        print(f"Load before: {os.getloadavg()[0]:.1f}, on {cores} cores")
        booking(100_000)
        running(options.commands, options.slots, options.rounds)
        print(f"Load after: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    main()
