"""What the night's view adds to calls on files, and to the start of a Python child."""

import json
import statistics
import tempfile
from pathlib import Path

from support.site import local_site

ROUNDS = 5
SCRIPT = """
    import json, os, subprocess, sys, timeit

    def write_and_remove():
        open("draft.txt", "w").close()
        os.remove("draft.txt")

    calls = {
        "os.stat": (lambda: os.stat("data.csv"), 5000),
        "open data": (lambda: open("data.csv").close(), 5000),
        "open a config file": (lambda: open("config.yaml").close(), 5000),
        "write and remove a file": (write_and_remove, 2000),
        "start a Python child": (lambda: subprocess.run([sys.executable, "-c", ""]), 10),
    }
    print(json.dumps({name: timeit.timeit(call, number=times) / times for name, (call, times) in calls.items()}))
"""


def main():
    with tempfile.TemporaryDirectory() as directory:
        site = local_site(Path(directory))
        site.leave_out_dask()
        for name in ("data.csv", "config.yaml"):
            site.write(name)
        ours, plain = [], []
        for _ in range(ROUNDS):
            site.finish(run := site.submit(SCRIPT))
            ours.append(site.printed(run))
            plain.append(json.loads(site.run("python", "script.py").stdout))
    for name in ours[0]:
        night, day = (statistics.median(times[name] for times in rounds) for rounds in (ours, plain))
        print(f"{name}: {night * 1e6:,.0f} µs, beside {day * 1e6:,.0f} µs: {night / day:.1f}")


if __name__ == "__main__":
    main()
