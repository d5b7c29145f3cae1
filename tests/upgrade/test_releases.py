"""Today's code with that of earlier releases, on real OAR and sshd. It needs the project's git history."""

import compileall
import os
import shutil
import subprocess
import sysconfig
import uuid
import venv
from pathlib import Path

import pytest
from support.site import ROOT, until

# The CI tests a copy that has none.
HISTORY = os.environ.get("OARNIGHT_GIT_HISTORY", ROOT)
FIRST_RELEASE, SECOND_RELEASE = "bf930f0", "09d6c3e"
AT_THE_SITE = ["--site", "nancy", "--walltime", "10m", "--max-attempts", "1", "--reservation", "now"]
SCRIPT = """
    from distributed import Client
    from dask_oarnight import checkpointed, current_run

    def square(number):
        import os
        os.system(f"echo {number} >>computed")
        return number * number

    run, client = current_run(), Client()
    squares = client.gather(client.map(checkpointed(square), range(5 if run.attempt == 1 else 10)))
    if run.attempt == 1:
        run.interrupt("half is done")
    else:
        print(sum(squares))
"""


class Installation:
    """An environment in the shared home, with this one's dependencies."""

    def __init__(self, testbed, release):
        name = f"home/python-{uuid.uuid4().hex[:6]}"
        self.bin = Path("/", name, "bin")
        outside = testbed.directory / name
        venv.create(outside, symlinks=True)
        (self._packages,) = outside.glob("lib/*/site-packages")
        (self._packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        (outside / "bin/oarnight").write_text(
            f"#!{self.bin}/python\nfrom dask_oarnight.cli import main\nmain()"
        )
        (outside / "bin/oarnight").chmod(0o755)
        self.install(release)

    def install(self, release):
        shutil.rmtree(self._packages / "dask_oarnight", ignore_errors=True)
        if release == "today":
            shutil.copytree(ROOT / "dask_oarnight", self._packages / "dask_oarnight")
        else:
            archive = subprocess.check_output(["git", "archive", release, "dask_oarnight"], cwd=HISTORY)
            subprocess.run(["tar", "-x"], input=archive, cwd=self._packages, check=True)
        # As pip does. The user cannot write here, so each of their processes would compile it again.
        compileall.compile_dir(self._packages, quiet=1)

    def give_to(self, site):
        site.forks_commands = False  # Forked commands would be today's.
        site.environment["PATH"] = f"{self.bin}:{site.environment['PATH']}"
        assert str(self.bin.parent) in site.run("python", "-c", "import dask_oarnight as o; print(o)").stdout


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE])
def test_a_night_booked_before_an_upgrade_starts_and_reuses_its_results(oar, testbed, release):
    installation = Installation(testbed, release)
    installation.give_to(oar)
    run = oar.submit(
        SCRIPT,
        "--max-attempts",
        "1",
        "--job-script-prologue",
        "while [ -e hold ]; do sleep 1; done",
    )
    oar.finish(run, "INTERRUPTED")
    oar.write("hold")
    oar.oarnight("resume", run)
    installation.install("today")
    (oar.directory / "hold").unlink()
    attempts = oar.finish(run)["attempts"]
    assert oar.log(run, attempt=2) == "285\n"
    assert sorted(oar.lines("computed")) == list("0123456789")
    assert attempts[1]["tasks"]["reused"] == 5


@pytest.mark.parametrize(
    ("decorator", "here"),
    [("checkpointed", "pathlib.Path(__file__).parent"), ("", "os.path.dirname(__file__)")],
)
def test_results_that_rest_on_a_path_from_the_script_are_reused(oar, testbed, decorator, here):
    source = f"""
        import os, pathlib, time
        from distributed import Client
        from dask_oarnight import checkpointed, current_run

        HERE = {here}

        def size(name):
            time.sleep(0.3)
            return len(open(os.path.join(HERE, name)).read()), time.time()

        run, client = current_run(), Client()
        print(client.gather(client.map({decorator}(size), ["data.csv", "config.yaml"])))
        if run.attempt == 1:
            run.interrupt("all is done")
    """
    installation = Installation(testbed, SECOND_RELEASE)
    installation.give_to(oar)
    oar.write("data.csv", "1")
    oar.write("config.yaml", "22")
    run = oar.submit(source, "--max-attempts", "1", *([] if decorator else ["--autosave"]))
    oar.finish(run, "INTERRUPTED")
    installation.install("today")
    oar.oarnight("resume", run)
    oar.finish(run)
    assert oar.log(run, attempt=2).splitlines()[0] == oar.log(run).splitlines()[0]


@pytest.mark.parametrize(("here", "there"), [(SECOND_RELEASE, "today"), ("today", SECOND_RELEASE)])
def test_a_site_of_another_release_is_told_to_set_up(laptop, testbed, here, there):
    Installation(testbed, here).give_to(laptop)
    give_site(laptop, Installation(testbed, there))
    laptop.write("script.py")
    assert (
        "Run 'oarnight setup nancy'" in laptop.oarnight("submit", *AT_THE_SITE, "script.py", code=None).stderr
    )
    assert not testbed.live_jobs()


@pytest.mark.parametrize("release", [FIRST_RELEASE, SECOND_RELEASE])
def test_a_run_at_a_site_outlives_the_upgrade_of_both_ends(laptop, testbed, release):
    here, there = Installation(testbed, release), Installation(testbed, release)
    here.give_to(laptop)
    give_site(laptop, there)
    run = laptop.submit(SCRIPT, *AT_THE_SITE)
    until(lambda: not testbed.live_jobs())
    here.install("today")
    there.install("today")
    assert laptop.status(run)["status"] == "INTERRUPTED"
    laptop.oarnight("resume", run)
    assert laptop.json("wait", run)["status"] == "COMPLETED"
    assert laptop.oarnight("logs", "--attempt", "2", run).stdout == "285\n"
    laptop.oarnight("fetch", run)
    assert sorted(laptop.lines("computed")) == list("0123456789")
    laptop.oarnight("report", run, "-o", "report.html")
    assert "COMPLETED" in (laptop.directory / "report.html").read_text()
    assert "Removed 1 run" in laptop.oarnight("clean", "--yes", run).stdout


def give_site(laptop, installation):
    python = installation.bin / "python"
    laptop.configure(
        f"jobqueue: {{oarnight: {{sites: {{nancy: {{ssh: nancy, cores: 1, python: {python}}}}}}}}}"
    )
