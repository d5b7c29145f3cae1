"""A chain of stages on real OAR, each of which ends long before its walltime. Needs root."""

import sys
import time

from support.oar import OarTestbed
from support.site import until

STAGE = """
    import sys
    import gate

    gate.wait_for("all booked")
    gate.tally("order", sys.argv[1])
"""


def main(length=30):
    with OarTestbed(["alpha-1", "alpha-2"], frugal=True) as testbed:
        site, runs = testbed.site(), []
        for number in range(length):
            after = ["--after", runs[-1]] if runs else []
            runs.append(site.submit(STAGE, "--cores", 1, "--walltime", "20m", *after, args=[number]))
        began = time.monotonic()
        site.write("all booked")
        for run in runs:
            # No command of ours is typed, since it might help the chain along.
            until(lambda: site.folder(run).history().status == "COMPLETED", 300)  # noqa: B023
        seconds = time.monotonic() - began
        assert site.lines("order") == list(map(str, range(length)))
        until(lambda: not testbed.live_jobs())
        withdrawals = sum(len(site.folder(run).history().withdrawn(1)) for run in runs)
        (jobs,) = testbed.sql("SELECT count(*) FROM jobs")
        print(f"{length} stages in {seconds:.0f} s: {withdrawals} withdrawals, and {jobs} jobs known to OAR")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
