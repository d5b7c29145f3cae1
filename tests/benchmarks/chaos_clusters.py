"""Real OAR and real Slurm, with the same ways to harm and to inspect them."""

import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import command_server
from support.oar import OarTestbed
from support.slurm import SlurmTestbed

_PRE_EMPTION = """
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=urgent Nodes=ALL PriorityTier=10 State=UP
"""


class Cluster:
    """``disk`` is a small file system for the runs' folders, as we see it; the user sees ``disk_inside``."""

    def processes(self):
        """The user's, as (host, pid, command line)."""
        return [
            (host, *line.split(maxsplit=1))
            for host in (self.frontend, *self.nodes)
            for line in self.root(host, "sh", "-c", "pgrep -a -U alice -r D,R,S,T || :").splitlines()
            if command_server.__file__ not in line
        ]

    def live_jobs(self):
        return self.testbed.live_jobs()

    def fresh_site(self):
        self.testbed.reset()
        self.disk = self.empty_disk()
        site = self.testbed.site()
        site.forks_commands = True
        site.state = self.disk / "oarnight"
        site.environment["XDG_STATE_HOME"] = str(self.disk_inside)
        return site


class Oar(Cluster):
    frontend, nodes = "frontend", ("alpha-1", "alpha-2", "alpha-3")
    commands = ("oarsub", "oarstat", "oarnodes", "oardel", "oarsh")
    disk_inside = Path("/mnt")
    pre_emptible = ("--booking", "besteffort")

    @classmethod
    @contextmanager
    def started(cls):
        with OarTestbed(list(cls.nodes), frugal=True) as testbed:
            cluster = cls()
            cluster.testbed, cluster.root = testbed, testbed.root
            yield cluster

    def empty_disk(self):
        return self.testbed.small_disk()

    def account(self):
        jobs = self.testbed.sql("SELECT job_id, job_user, state FROM jobs ORDER BY job_id DESC LIMIT 4")
        hosts = (
            self.root(host, "sh", "-c", "ps axf; tail -n 60 /var/log/oar.log")
            for host in (self.frontend, *self.nodes)
        )
        return "\n".join([*jobs, *hosts])

    def bring_forward(self, job_id):
        self.testbed.bring_forward(job_id)

    def pre_empt(self):
        self.testbed.as_user("bob", "oarsub", "-l", "nodes=3,walltime=0:5", "true", check=False)

    def revive_nodes(self):
        """As an administrator would."""
        for host in self.testbed.sql("SELECT DISTINCT host FROM resources WHERE state != 'Alive'"):
            self.root("frontend", "oarnodesetting", "-h", host, "-s", "Alive", check=False)

    def start_afresh(self):
        self.testbed.is_spoilt = True


class Slurm(Cluster):
    frontend, nodes = "front", ("node1", "node2", "node3")
    commands = ("sbatch", "squeue", "sinfo", "scontrol", "scancel", "srun")
    pre_emptible = ()

    @classmethod
    @contextmanager
    def started(cls):
        cluster = cls()
        cluster.testbed = SlurmTestbed(CONF=_PRE_EMPTION)
        cluster.disk_inside = disk = cluster.testbed.directory.with_suffix(".disk")
        with ExitStack() as stack:
            disk.mkdir()
            stack.callback(disk.rmdir)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=1777", "small", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
            stack.enter_context(cluster.testbed)
            yield cluster

    def root(self, host, *words):
        return self.testbed.call("on", host, *words)

    def empty_disk(self):
        for path in self.disk_inside.iterdir():
            shutil.rmtree(path)
        return self.disk_inside

    def account(self):
        return self.testbed.root("sh", "-c", "squeue --states=all; sinfo")

    def bring_forward(self, job_id):
        self.testbed.root("sh", "-c", f"scontrol update JobId={job_id} StartTime=now || :")

    def pre_empt(self):
        self.testbed.root("sbatch", "-purgent", "-N3", "--exclusive", "-o/dev/null", "--wrap=true")

    def revive_nodes(self):
        for host in self.testbed.root("sinfo", "-h", "-N", "-pmain", "-tdown,drain", "-o%N").split():
            self.testbed.root("sh", "-c", f"scontrol update NodeName={host} State=RESUME || :")

    def start_afresh(self):
        self.testbed.call("down")
