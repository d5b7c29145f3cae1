"""A host of the OAR testbed with its own files and no OAR command, which reaches two sites over real sshd."""

import json
import sys
import uuid
from pathlib import Path

from support.site import Site


def laptop_site(testbed):
    """Carol's, on gamma-1's own disk. Nancy is alice's account with cluster alpha, rennes is bob's with beta."""
    name = uuid.uuid4().hex[:6]
    keys = """
        mkdir -p /srv/laptop; chown carol /srv/laptop
        for user in alice bob; do cat /home/carol/.ssh/id_ed25519.pub >>/home/$user/.ssh/authorized_keys; done
        printf 'Host %s\\n HostName frontend.oar.test\\n User %s\\n' nancy alice rennes bob >/home/carol/.ssh/config
        printf 'Host lyon\\n HostName frontend.oar.test\\n Port 2\\n' >>/home/carol/.ssh/config
        rm -rf /home/alice/.local/state /home/bob/.local/state
    """
    testbed.root("gamma-1", "sh", "-ec", keys)
    prefix = [*testbed.command("root", "gamma-1", "runuser", "-u", "carol", "--"), "env", "HOME=/home/carol"]
    site = Site(testbed.files_of("gamma-1") / "srv/laptop" / name, Path("/srv/laptop", name), prefix)
    sites = {
        "lyon": {"ssh": "lyon"},
        "nancy": {"ssh": "nancy", "cluster": "alpha", "python": sys.executable},
        "rennes": {"ssh": "rennes", "cluster": "beta", "python": sys.executable},
    }
    configure(site, sites)
    return site


def configure(laptop, sites):
    # The laptop's variables stay on the laptop, and charts cost each attempt seconds.
    settings = {"sites": sites, "cores": 1, "job-script-prologue": ["export MPLBACKEND=none"]}
    laptop.configure(json.dumps({"jobqueue": {"oarnight": settings}}))


def hang_up(testbed):
    for _, pid, _ in testbed.processes("carol", hosts=["gamma-1"]):
        testbed.root("gamma-1", "kill", pid, check=False)
