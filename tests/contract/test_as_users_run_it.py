"""The README's example on real OAR, with none of the savings that the other tests make."""

import json
import time

from support.oar import OarTestbed
from support.site import ROOT, SAVINGS


def test_the_example_completes_while_it_is_looked_at_every_second():
    with OarTestbed(["alpha-1", "alpha-2", "alpha-3"], frugal=False) as testbed:
        site = testbed.site()
        site.forks_commands = False
        site.environment = {name: value for name, value in site.environment.items() if name not in SAVINGS}
        site.write("grid_search.py", (ROOT / "docs/examples/grid_search.py").read_text())
        site.configure("jobqueue: {oarnight: {reservation: +1h, walltime: 10m, processes: 1}}")
        site.run("python", "grid_search.py")
        site.write("grid_search.py", "raise SystemExit('this edit came after the booking')")
        (folder,) = site.runs()
        testbed.bring_forward(folder.history().current.job_id)
        seen = ["BOOKED"]
        while seen[-1] in ("BOOKED", "RUNNING"):
            time.sleep(1)
            result = site.oarnight("status", "--json", "last")
            (status,) = json.loads(result.stdout)
            seen.append(status["status"])
            assert result.stderr == ""
        assert list(dict.fromkeys(seen)) == ["BOOKED", "RUNNING", "COMPLETED"], site.account()
        assert (len(status["attempts"]), len(status["attempts"][0]["nodes"]), status["warnings"]) == (
            1,
            3,
            [],
        )
        assert "Best: C=" in site.log(folder.id)
        testbed.assert_idle()
        assert "<svg" in folder.report.read_text()
