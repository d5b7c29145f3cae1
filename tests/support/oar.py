"""Drives ci/oar-testbed: real OAR, with each host in namespaces or a container of its own."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from support import command_server
from support.site import ROOT, Site, is_under_test, until

ALPHA = [f"alpha-{number}.oar.test" for number in (1, 2, 3)]
AWKWARD_FOLDER = 'l\'été "$HOME" `id` !x'
_USER_IDS = {"alice": 27701, "bob": 27702, "carol": 27703}
_LIVE = "state NOT IN ('Terminated', 'Error')"
# A run that is under way may book more jobs.
_BEYOND_REPAIR = f"SELECT 1 FROM jobs WHERE {_LIVE} AND state != 'Waiting' AND job_user = 'alice'"
_REVIVE_NODES = """
    DELETE FROM resource_logs WHERE attribute = 'state';
    UPDATE resources SET state = 'Alive', state_num = 1, next_state = 'UnChanged' WHERE state != 'Alive'
"""
# The lock keeps the scheduler from writing back the date that it had read.
_BRING_FORWARD = """
    LOCK jobs, gantt_jobs_predictions;
    UPDATE jobs SET start_time = extract(epoch FROM now()) WHERE job_id = {job_id};
    UPDATE gantt_jobs_predictions SET start_time = extract(epoch FROM now())
    WHERE moldable_job_id IN (SELECT moldable_id FROM moldable_job_descriptions WHERE moldable_job_id = {job_id})
"""
_CLONE_MOUNT = """
import ctypes, os, sys
source, target = (os.open(f"/proc/{pid}/ns/mnt", os.O_RDONLY) for pid in sys.argv[1:3])
libc, path = ctypes.CDLL(None), os.fsencode(sys.argv[3])
OPEN_TREE, MOVE_MOUNT, HERE, CLONE, FROM_DESCRIPTOR = 428, 429, -100, 1, 4
assert libc.setns(source, 0) == 0
tree = libc.syscall(OPEN_TREE, HERE, path, CLONE)
assert libc.setns(target, 0) == 0
assert libc.syscall(MOVE_MOUNT, tree, b"", HERE, path, FROM_DESCRIPTOR) == 0
"""


class OarTestbed:
    def __init__(self, nodes=None, frugal=None):
        name = f"oar{uuid.uuid4().hex[:6]}"
        self.directory = Path("/var/tmp") / name
        settings = {
            "NAME": name,
            "SHARE": f"{ROOT} {sys.prefix} {os.environ.get('OARNIGHT_WHEELS', '')}",
            "NODES": " ".join(nodes or ()),
            "FRUGAL": "yes" if (is_under_test() if frugal is None else frugal) else "",
        }
        self._settings = [f"OAR_TESTBED_{key}={value}" for key, value in settings.items()]
        self.hosts = nodes or ["alpha-1", "alpha-2", "alpha-3", "beta-1", "beta-2", "gamma-1"]
        self.is_spoilt = False
        self._repairs = []

    def command(self, *words, user="alice"):
        return [
            "env",
            *self._settings,
            f"OAR_TESTBED_USER={user}",
            str(ROOT / "ci/oar-testbed"),
            *map(str, words),
        ]

    def _call(self, *words, check=True, user="alice"):
        result = subprocess.run(
            self.command(*words, user=user), capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        assert not (check and result.returncode), f"{words}: {result.stdout}{result.stderr}"
        return result

    def __enter__(self):
        require_root()
        self._call("up")
        return self

    def __exit__(self, *_):
        self._call("down")
        shutil.rmtree(self.directory)

    def root(self, host, *words, check=True):
        return self._call("root", host.partition(".")[0], *words, check=check).stdout

    def as_user(self, user, *words, host=None, check=True):
        if host:
            return self._call(
                "root", host.partition(".")[0], "runuser", "-u", user, "--", *words, check=check
            )
        return self._call("run", *words, user=user, check=check)

    def sql(self, query):
        return self.root(
            "database", "runuser", "-u", "postgres", "--", "/run/psql", "-Atq", "oar", "-c", query
        ).splitlines()

    def job(self, job_id):
        return json.loads(self.as_user("alice", "oarstat", "-fJ", "-j", job_id).stdout)[str(job_id)]

    def job_of(self, folder):
        return self.job(folder.history().current.job_id)

    def bring_forward(self, job_id):
        """Have a later reservation start now. A near one would race with the test."""
        self.sql(_BRING_FORWARD.format(job_id=job_id))

    def live_jobs(self):
        return self.sql(f"SELECT job_id FROM jobs WHERE {_LIVE} ORDER BY job_id")

    def processes(self, user="alice", hosts=None):
        """The user's processes, as (host, pid, command line)."""
        return [
            (host, *line.split(maxsplit=1))
            for host in hosts or ["frontend", *self.hosts]
            for line in self.root(host, "pgrep", "-a", "-U", _USER_IDS[user], check=False).splitlines()
            if command_server.__file__ not in line
        ]

    def kill(self, host, pattern):
        """SIGKILL those of alice's processes on that host whose command line holds the pattern."""
        pids = [pid for _, pid, line in self.processes(hosts=[host]) if pattern in line]
        assert pids, f"nothing matches {pattern!r} on {host}"
        self.root(host, "kill", "-KILL", *pids, check=False)

    def assert_idle(self):
        until(lambda: not self.live_jobs(), 90, self.live_jobs)
        until(lambda: not self.processes(), 60, self.processes)

    def site(self, user="alice", name=None):
        name = name or f"p{uuid.uuid4().hex[:6]}"
        flags = ["--reservation", "now", "--walltime", "10m"]
        home = self.directory / "home" / user
        inside, prefix = Path("/home", user, name), self.command("run", user=user)
        return Site(home / name, inside, prefix, flags=flags, forks_commands=is_under_test())

    def afterwards(self, repair, *arguments):
        """Have the next test's reset undo a change, which costs less than a new cluster."""
        self._repairs.append((repair, arguments))

    def stop_hooks(self):
        """Stop the frontend's OAR sshd, which runs --notify commands."""
        self.stop_oarsh("frontend")

    def stop_oarsh(self, host):
        self._stop_sshd(host, "$(pgrep -f 'sshd.* /etc/oar/sshd_[c]onfig')")

    def stop_logins(self):
        self._stop_sshd("frontend", "$(cat /run/login.pid)")

    def _stop_sshd(self, host, pid):
        self.afterwards(self._call, "sshd", host.partition(".")[0])
        self.root(host, "sh", "-c", f"kill {pid}")

    def small_disk(self):
        """An empty file system of 4 MiB, which is /mnt on every host. Returns where the test sees it."""
        disk = self._mount_small_disk()
        self.root("frontend", "find", "/mnt", "-mindepth", 1, "-delete")
        return disk

    def _mount_small_disk(self):
        disk, frontend = self.files_of("frontend") / "mnt", self._init("frontend")
        if "small /mnt tmpfs " in Path(f"/proc/{frontend}/mounts").read_text():
            return disk
        self.root("frontend", "mount", "-t", "tmpfs", "-o", "size=4m,mode=1777", "small", "/mnt")
        for host in self.hosts:
            # Each host has a mount namespace of its own, so the mount is cloned into it.
            subprocess.run(
                [sys.executable, "-c", _CLONE_MOUNT, frontend, self._init(host), "/mnt"], check=True
            )
        return disk

    def files_of(self, host):
        return Path(f"/proc/{self._init(host)}/root")

    def _init(self, host):
        return (self.directory / "run" / host / "pid").read_text().split()[0]

    def reset(self):
        """Ready for the next test. One that broke the cluster for good says so, and a new one is started."""
        repairs, self._repairs = self._repairs, []
        if self.is_spoilt or self.sql(_BEYOND_REPAIR):
            self._call("down")
            self._call("up")
            self.is_spoilt = False
            return
        for repair, arguments in reversed(repairs):
            repair(*arguments)
        # With no hook, a deleted job books none of its owner's queued runs.
        if jobs := self.sql(f"{_REVIVE_NODES}; UPDATE jobs SET notify = NULL WHERE {_LIVE} RETURNING job_id"):
            self.root("frontend", "oardel", *jobs, check=False)
            until(lambda: not self.live_jobs(), 90, self.live_jobs)


class ComposeTestbed(OarTestbed):
    """The same from the "tests" service of ci/compose.yaml, whose volumes are mounted beforehand."""

    def __init__(self):
        super().__init__()
        self.directory = Path(os.environ["OAR_TESTBED_DIR"])

    def __exit__(self, *_):
        self._call("down")

    def _mount_small_disk(self):
        Path("/mnt").chmod(0o1777)
        return Path("/mnt")

    def files_of(self, host):
        return self.directory / host


def require_root():
    assert os.geteuid() == 0, "This testbed needs root. See docs/contributing.md."
