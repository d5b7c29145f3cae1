"""Booking from a laptop: a host with its own files and no OAR command, over real sshd."""

import json
import os
import subprocess
import sys
import uuid
from datetime import datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from support.site import Site, until

NIGHT = datetime.now(ZoneInfo("Europe/Paris")) + timedelta(days=2)
THAT_NIGHT = ["--reservation", f"{NIGHT:%A} night"]


@pytest.fixture
def laptop(testbed):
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
    site.configure(json.dumps({"jobqueue": {"oarnight": {"sites": sites, "cores": 1}}}))
    yield site
    hang_up(testbed)


def hang_up(testbed):
    for _, pid, _ in testbed.processes("carol", hosts=["gamma-1"]):
        testbed.root("gamma-1", "kill", pid, check=False)


def test_setup_submit_disconnect_and_fetch(laptop, testbed):
    wheels = os.environ.get("OARNIGHT_WHEELS")
    assert wheels, "The testbed has no route out: set OARNIGHT_WHEELS to a folder of wheels, as .ci/run does."
    alice = testbed.site()
    alice.write(
        "../.config/pip/pip.conf", f"[global]\nno-index = yes\nfind-links = {wheels}\n[install]\ncompile = no"
    )
    laptop.configure("jobqueue: {oarnight: {sites: {nancy: {ssh: nancy, cores: 1}}}}")
    laptop.write("requirements.txt", "dask-oarnight\niniconfig\n")
    laptop.write("model.py", "FACTOR = 2")
    laptop.write("data/in.txt", "21")
    laptop.write("notes.txt", "mine")
    laptop.write(
        "experiment.py",
        """
        import os, pathlib, sys
        from distributed import Client
        from dask_oarnight import OARNightCluster, current_run
        import model

        def work():
            import iniconfig
            return model.FACTOR * int(open("data/in.txt").read())

        cluster = OARNightCluster(site="nancy", reservation="+10s", walltime="10m", inputs="data")
        print("secret:", os.environ.get("LAPTOP_SECRET"), sys.prefix)
        pathlib.Path("result.txt").write_text(str(Client(cluster).submit(work).result()))
        pathlib.Path("notes.txt").write_text("the run's")
        (current_run().checkpoint_directory / "weights").write_text("w")
        """,
    )
    assert "oarnight setup nancy" in laptop.run("python", "experiment.py", code=1).stderr
    laptop.oarnight("setup", "nancy")
    assert "oarnight fetch" in laptop.run("python", "experiment.py", env={"LAPTOP_SECRET": "x"}).stdout
    hang_up(testbed)
    laptop.write("model.py", "FACTOR = 3")
    until(lambda: not testbed.live_jobs())

    status = laptop.status("last")
    assert (status["status"], status["site"], status["warnings"]) == ("COMPLETED", "nancy", [])
    assert laptop.oarnight("logs", "last").stdout == "secret: None /home/alice/.local/share/oarnight/venv\n"
    assert "your own notes.txt differs" in laptop.oarnight("fetch", "last").stdout
    files = ("result.txt", "notes.txt", f"notes.{status['id']}.txt", "model.py")
    assert [laptop.lines(name)[0] for name in files] == ["42", "mine", "the run's", "FACTOR = 3"]
    assert (laptop.folder(status["id"]).path / "fetched/checkpoint/weights").exists()
    assert laptop.oarnight("fetch", "last").stdout == "Nothing is new.\n"

    laptop.oarnight("resume", "--update-code", "last")
    laptop.oarnight("wait", "last")
    laptop.oarnight("fetch", "last")
    assert laptop.lines("result.txt") == ["63"]
    laptop.oarnight("report", "last", "-o", "report.html")
    assert "COMPLETED" in (laptop.directory / "report.html").read_text()


def fill(testbed, user, cluster, size, days=0):
    date = f"{NIGHT + timedelta(days):%F} 18:00:00"
    testbed.as_user(user, "oarsub", "-r", date, "-l", f"{{cluster='{cluster}'}}/nodes={size},walltime=16")


def test_the_site_with_room_is_chosen_and_the_others_are_named(laptop, testbed):
    laptop.write("script.py")
    fill(testbed, "carol", "alpha", 3)
    plan = laptop.oarnight("plan", "--site", "any", "--reservation", "earliest", "--walltime", "1h")
    assert "1 at nancy" in plan.stdout
    assert "1 at rennes" in plan.stdout
    receipt = laptop.oarnight("submit", "--site", "any", *THAT_NIGHT, "script.py").stdout
    assert "lyon was skipped: Cannot reach lyon" in receipt
    assert "nancy was skipped: There is no room" in receipt
    assert (laptop.status("last")["site"], laptop.status("last")["status"]) == ("rennes", "BOOKED")
    assert laptop.json("cancel", "last")[0]["status"] == "CANCELLED"

    fill(testbed, "carol", "beta", 2)
    full = laptop.oarnight("submit", "--site", "nancy,rennes", *THAT_NIGHT, "script.py", code=1).stderr
    assert (full.count("There is no room"), "No site can take this run" in full) == (2, True)
    hang_up(testbed)
    testbed.stop_logins()
    assert laptop.oarnight("submit", "--site", "any", "script.py", code=1).stderr.count("Cannot reach") == 3
    # With nothing to do, no site is even tried.
    for command, words in (("deploy", "Nothing waits to be booked"), ("status", "CANCELLED")):
        result = laptop.oarnight(command, "-v")
        assert (words in result.stdout, result.stderr) == (True, "")
    assert len(laptop.runs()) == 1


def test_deploy_moves_a_waiting_run_to_the_site_that_can_take_it(laptop, testbed):
    for user, cluster in (("alice", "alpha"), ("bob", "beta")):
        for days in (2, 4):
            fill(testbed, user, cluster, 1, days)
    run = laptop.submit("", "--site", "nancy", "--site", "rennes", *THAT_NIGHT)
    assert (laptop.status(run)["site"], laptop.status(run)["status"]) == ("nancy", "QUEUED")
    testbed.as_user("bob", "oardel", testbed.live_jobs()[-1])
    until(lambda: len(testbed.live_jobs()) == 3)
    (moved,) = laptop.json("deploy")
    assert (moved["id"], moved["site"], moved["status"]) == (run, "rennes", "BOOKED")
    assert not list(testbed.directory.glob("home/alice/.local/state/oarnight/*/*"))


def test_the_dashboard_and_the_log_of_a_running_remote_run(laptop, testbed):
    script = "import time\nprint('up')\ntime.sleep(600)"
    run = laptop.submit(script, "--cluster", "beta", "--reservation", "now", "--walltime", "10m")
    until(lambda: laptop.oarnight("logs", run).stdout == "up\n")
    tunnel = subprocess.Popen(laptop.command("oarnight", "dashboard", run), stdout=subprocess.PIPE, text=True)
    link = tunnel.stdout.readline().strip().replace("/status", "/health")
    visit = f"import urllib.request as web; print(web.build_opener(web.HTTPCookieProcessor).open({link!r}).read())"
    assert laptop.run("python", "-c", visit).stdout == "b'ok'\n"
    assert laptop.json("cancel", run)[0]["status"] == "CANCELLED"
    tunnel.communicate(timeout=60)
    assert "Removed 1 run" in laptop.oarnight("clean", "--yes", run).stdout
    assert not list(testbed.directory.glob("home/*/.local/state/oarnight/runs/*"))


def test_a_sweep_is_previewed_run_and_fetched_from_the_laptop(laptop, testbed):
    laptop.write("work.sh", "echo $(($1 * 2)) >double-$1")
    flags = ["--site", "nancy", "--reservation", "now", "--walltime", "10m"]
    command = ["--", "sh", "work.sh", "[1:3]"]
    assert "cluster=" in laptop.json("sweep", "--dry-run", *flags, *command)["job_script"]
    assert not testbed.live_jobs()
    run = laptop.json("sweep", "--wait", *flags, *command)["id"]
    assert [command["status"] for command in laptop.status(run)["commands"]] == ["done", "done"]
    laptop.oarnight("fetch", run)
    assert laptop.lines("double-1") + laptop.lines("double-2") == ["2", "4"]
