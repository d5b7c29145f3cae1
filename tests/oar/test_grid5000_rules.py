"""Real OAR with what Grid'5000 has, or may have: short forms, stricter rules, other networks and architectures."""

import sys

from support.oar import ALPHA

from dask_oarnight.night.common.plan import Plan

RULE = r"""
die("[ADMISSION RULE] Error: not here\n") if $notify =~ /exec:/ or grep { /^(postpone|deadline)/ } @{$type_list};
$jobproperties =~ s/^(?:cluster=)?(alpha|beta)$/cluster='$1'/;
"""


def test_short_forms_and_refused_additions_are_booked(oar, testbed):
    testbed.afterwards(testbed.sql, "DELETE FROM admission_rules WHERE rule LIKE '%Error: not here%'")
    rule = oar.write("rule.pl", RULE)
    testbed.root("frontend", "runuser", "-u", "oar", "--", "oaradmissionrules", "-n", "-P", 1, "-r", rule)
    for properties in ("beta", "cluster=beta"):
        run = oar.submit("", "--properties", properties, "--booking", "batch", "--reservation", "+3h")
        reserved = testbed.job_of(oar.folder(run))["reserved_resources"].values()
        assert {resource["network_address"][:4] for resource in reserved} == {"beta"}
        assert [note.split(",")[0].split(".")[0] for note in oar.folder(run).history().notes] == [
            "The site refused --notify exec:",
            "The site refused the job type postpone",
        ]


def test_foreign_nodes_run_their_own_python_and_fall_back_to_ethernet(oar, testbed):
    def add_fast_network(number):
        address = [f"10.78.0.{number}/24", "dev", "eth0", "label", "eth0:ib"]
        testbed.root(f"alpha-{number}", "ip", "addr", "add", *address)
        testbed.afterwards(testbed.root, f"alpha-{number}", "ip", "addr", "del", *address)

    # The frontend's interpreter runs only there, and the nodes' only on them.
    only_on = 'case $(hostname) in {}*) exec {} "$@" ;; esac; echo "Exec format error" >&2; exit 126'
    oar.stand_in("x86-python", only_on.format("frontend", sys.executable))
    oar.stand_in("arm-python", only_on.format("alpha", sys.executable))
    script = """
        import json
        from distributed import Client
        print(json.dumps(sorted(address.split(":")[1][2:] for address in Client().nthreads())))
    """
    oar.write("script.py", script)
    book = f"""
import dataclasses, sys
from dask_oarnight import OARNightCluster
from dask_oarnight.backends.oar import OarBackend
sys.executable = "{oar.inside}/bin/x86-python"
OarBackend.settle = lambda self, request: (dataclasses.replace(request, interface="eth0:ib"), [])
options = dict(reservation="now", walltime="10m", cluster="alpha", cores=1, python="{oar.inside}/bin/arm-python")
print(OARNightCluster.book("script.py", nodes=2, **options).id)
"""

    def warnings_and_addresses():
        run = oar.run("python", "-c", book).stdout.split()[-1]
        warnings = oar.finish(run)["warnings"]
        testbed.assert_idle()
        return warnings, oar.printed(run)

    add_fast_network(1)
    warnings, addresses = warnings_and_addresses()
    assert warnings == [f"eth0:ib does not work on {ALPHA[1]}, so Dask uses Ethernet on every node."]
    assert (len(addresses), "10.78" in str(addresses)) == (2, False)
    add_fast_network(2)
    assert warnings_and_addresses() == ([], ["10.78.0.1", "10.78.0.2"])
    # An interface that the user names also carries the links to the supervisor.
    run = oar.submit(
        "", "--no-dask", "--nodes", 2, "--properties", f"host IN {tuple(ALPHA[:2])}", "--interface", "eth0:ib"
    )
    oar.finish(run)
    assert Plan.read(oar.folder(run), 1).supervisor[0].startswith("10.78.")
