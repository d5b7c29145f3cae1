"""A user at a keyboard, on this machine or on a testbed's frontend."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from dask_oarnight.runs.folder import RunFolder, scan
from dask_oarnight.runs.past import TICK
from dask_oarnight.runs.states import LIVE
from support import command_server, preloading

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
# Seconds after which a file's date is clearly later than an event.
TICK_OVER = 1.25 * TICK / 1e9

SAVINGS = {
    # Charts cost each attempt seconds, and Matplotlib does not load with this. See draw_charts.
    "MPLBACKEND": "none",
    # Each process that imports Dask would start NumPy's threads, and read the system's certificates.
    "GOTO_NUM_THREADS": "1",
    "SSL_CERT_FILE": os.devnull,
}
# Lets a script wait on a condition that the test controls, from any node.
GATE = """
import os, pathlib, time

def mark(name, content=""):
    pathlib.Path(f".{name}.{os.getpid()}").write_text(str(content))
    os.rename(f".{name}.{os.getpid()}", name)

def wait_for(name):
    # An edit within a clock tick before a program starts passes for that program's, so the tick must be over.
    while not os.path.exists(name) or time.time() < os.path.getctime(name) + TICK_OVER:
        time.sleep(0.05)

def node():
    from distributed import get_worker
    return get_worker().name.rpartition("-")[0]

def tally(name, line):
    with open(name, "a") as file:
        file.write(f"{line}\\n")
"""
GATE += f"\nTICK_OVER = {TICK_OVER}\n"

# An interpreter for the night, with which some of its processes never come up.
_WITHOUT_ROLES = """#!/bin/sh
case $3:$5 in {left_out}) exec sleep 900 ;; esac
exec {python} "$@"
"""
# A forked command would not heed these.
_READ_AT_START = re.compile(r"(DASK_(?!CONFIG$)|PYTHON|LC_|LD_|TZ$|TMPDIR$)")


def is_under_test():
    """Tests are spared what start-up work they can be. The benchmarks need the real costs."""
    return "PYTEST_CURRENT_TEST" in os.environ


def until(condition, timeout=150, what=None):
    """The condition's first true value."""
    give_up = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert time.monotonic() < give_up, f"Timed out waiting for {what() if what else condition}"
        # A costly condition must leave the cores to what it waits for.
        time.sleep(min(0.1 + 20 * (time.monotonic() - began), 1.5))


class Site:
    """``directory`` is the user's project as the test sees it; ``inside`` is the same as the user sees it."""

    def __init__(self, directory, inside=None, prefix=(), environment=None, flags=(), forks_commands=False):
        self.directory, self.inside = directory, inside or directory
        self.prefix, self.flags = list(prefix), list(flags)
        self.forks_commands, self.borrows_observer = forks_commands, False
        self.state = directory.with_name(directory.name + "-state") / "oarnight"
        self.environment = {
            "PATH": f"{BIN}:/usr/local/bin:/usr/bin:/bin",
            "LANG": "C.UTF-8",
            "XDG_STATE_HOME": f"{self.inside}-state",
            "DASK_CONFIG": f"{self.inside}-config",
            **SAVINGS,
            # A run keeps its booking's variables, so the job's own processes are measured too.
            **{name: value for name, value in os.environ.items() if name.startswith("COVERAGE_")},
            **(environment or {}),
        }
        directory.mkdir(parents=True)
        self._adopt(directory)
        self.write("gate.py", GATE)

    def _adopt(self, path):
        owner = self.directory.parent.stat()
        os.chown(path, owner.st_uid, owner.st_gid)

    def write(self, name, content="", executable=False):
        path = self.directory / name
        for folder in reversed(path.parents):
            if not folder.exists():
                folder.mkdir()
                self._adopt(folder)
        path.write_text(textwrap.dedent(content).lstrip("\n"))
        path.chmod(0o755 if executable else 0o644)
        self._adopt(path)
        return self.inside / name

    def configure(self, yaml):
        self.write(f"../{self.directory.name}-config/oarnight.yaml", yaml)

    def draw_charts(self):
        del self.environment["MPLBACKEND"]

    def leave_out_dask(self, roles=("scheduler", "agent"), attempt="*"):
        """For runs that need no worker: Dask is most of an attempt's cost. Returns their interpreter."""
        left_out = "|".join(f"{role}:{attempt}" for role in roles)
        script = _WITHOUT_ROLES.format(left_out=left_out, python=shlex.quote(sys.executable))
        python = os.path.normpath(self.write(f"../{self.directory.name}-python", script, executable=True))
        self.flags += ["--python", python]
        return python

    def stand_in(self, name, script):
        """Put a command first on the user's PATH."""
        self.write(f"bin/{name}", "#!/bin/sh\n" + textwrap.dedent(script), executable=True)
        self.environment["PATH"] = f"{self.inside}/bin:{self.environment['PATH']}"

    def list_gpus(self, nvidia_smi):
        """That script lists the cards. An empty library hides this machine's own driver, so none is tried."""
        self.stand_in("nvidia-smi", nvidia_smi)
        self.write("bin/libcuda.so.1")
        self.environment["LD_LIBRARY_PATH"] = f"{self.inside}/bin"

    def command(self, *words, env=None):
        variables = [f"{name}={value}" for name, value in (self.environment | (env or {})).items()]
        in_project = ["sh", "-c", 'cd "$0" && exec "$@"', str(self.inside)]
        return [*self.prefix, "env", *variables, *in_project, *map(str, words)]

    def run(self, *words, env=None, code=0, input=""):
        """In a new process. ``code`` is the status to expect; None accepts any."""
        result = subprocess.run(self.command(*words, env=env), capture_output=True, text=True, input=input)
        return self._checked(result, code)

    def oarnight(self, *words, env=None, code=0, input=""):
        """As ``run``, but forked from the command server if that makes no difference."""
        environment = {name: str(value) for name, value in (self.environment | (env or {})).items()}
        has_settings = self.directory.with_name(f"{self.directory.name}-config").exists()
        if not self.forks_commands or has_settings or any(map(_READ_AT_START.match, environment)):
            return self.run("oarnight", *words, env=env, code=code, input=input)
        result = command_server.run(self.prefix, list(map(str, words)), str(self.inside), environment, input)
        return self._checked(result, code)

    def _checked(self, result, code):
        assert code in (None, result.returncode), (
            f"exit {result.returncode}\n{result.stdout}{result.stderr}{self.account()}"
        )
        return result

    def json(self, command, *words, **options):
        return json.loads(self.oarnight(command, "--json", *words, **options).stdout)

    def submit(self, source, *flags, name="script.py", args=(), **options):
        """Book a script, with the site's usual flags, and return the run's id."""
        self.write(name, source)
        if self.borrows_observer and re.search("checkpointed|--autosave|--freeze", f"{source} {flags}"):
            preloading.lend_build(self.state)
        return self.json("submit", *self.flags, *flags, name, *args, **options)["id"]

    def status(self, run):
        (found,) = self.json("status", run)
        return found

    def runs(self):
        return list(scan(self.state))

    def folder(self, run):
        return RunFolder(self.state / "runs" / run)

    def finish(self, run, expect="COMPLETED", timeout=240):
        """Wait for the run's end without any command that could help it along."""
        until(lambda: self.folder(run).history().status not in LIVE, timeout, self.account)
        found = self.status(run)
        assert found["status"] == expect, f"{found}{self.account()}"
        return found

    def log(self, run, name="script", attempt=1):
        path = self.folder(run).logs(attempt) / f"{name}.log"
        return path.read_text() if path.exists() else ""

    def printed(self, run, attempt=1):
        """The JSON that the script printed last. While it runs, its log is a moment behind."""
        lines = until(lambda: re.findall(r"^[{\[].*", self.log(run, attempt=attempt), re.MULTILINE), 10)
        return json.loads(lines[-1])

    def tracebacks(self, run):
        logs = (path.read_text() for path in self.folder(run).path.glob("attempts/*/logs/*"))
        return "\n".join(
            log[max(log.index("Traceback") - 200, 0) :][:3000] for log in logs if "Traceback" in log
        )

    def await_file(self, name):
        until((self.directory / name).exists, what=self.account)
        return (self.directory / name).read_text()

    def lines(self, name):
        path = self.directory / name
        return path.read_text().splitlines() if path.exists() else []

    def account(self):
        """The ends of all journals and logs, for a failed test's message."""
        paths = [
            *self.state.glob("runs/*/events/*"),
            *sorted(self.state.glob("runs/*/attempts/*/logs/*.log")),
        ]
        return "".join(
            f"\n--- {path.relative_to(self.state)}\n{path.read_text(errors='replace').strip()[-900:]}"
            for path in paths[:24]
        )


def local_site(tmp_path):
    (tmp_path / "home").mkdir()
    environment = {"HOME": tmp_path / "home", "MPLCONFIGDIR": tmp_path.parent / "matplotlib"}
    flags = ["--backend", "local", "--reservation", "now", "--walltime", "10m"]
    site = Site(
        tmp_path / "project", prefix=["env", "-i"], environment=environment, flags=flags, forks_commands=True
    )
    site.borrows_observer = True
    return site
