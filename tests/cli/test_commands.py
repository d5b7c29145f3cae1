"""The command line: refusals by day, and looking at runs."""

import json
import os
import pty
import re
import shutil
import subprocess
import urllib.error
import urllib.request
from datetime import datetime

import pytest
from support.site import until

from dask_oarnight.tracking.refresh import refresh_status

LATER = ["--reservation", "+5h"]
ONE_AT_A_TIME = {"working-days": [], "max-reservations": 1, "horizon": "24h"}


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--backend", "local", "missing.py"], 2, "Cannot read the script"),
        (["--backend", "local", "typo.py"], 2, "typo.py, line 2: SyntaxError"),
        (["--backend", "local", "uses_typo.py"], 2, "typo.py, line 2: SyntaxError"),
        (["--backend", "local", "scales.py"], 2, "line 3, scales the cluster"),
        (["--node", "2", "gate.py"], 2, "--nodes"),
        (["--backend", "local", "--reservation", "2020-01-01 19:00", "gate.py"], 2, "in the past"),
        (["--backend", "local", "--walltime", "1m", "--stop-margin", "2m", "gate.py"], 2, "leaves no time"),
        (["--backend", "local", "--inputs", "nowhere", "gate.py"], 2, "does not exist"),
        (
            ["--backend", "local", "--worker-extra-args", "--lifetme 1h", "gate.py"],
            2,
            "Did you mean '--lifetime'",
        ),
        (["--backend", "local", "--job-script-prologue", "if true", "gate.py"], 2, "not valid shell"),
        (["--backend", "local", "--python", "/bin/false", "gate.py"], 2, "needs dask-oarnight installed"),
        (["--backend", "local", "--notify", "nosuch://token", "gate.py"], 2, "does not understand entry 1"),
        (["--backend", "local", "--policy", "grid5000", "--walltime", "200h", "gate.py"], 1, "at most 168 h"),
        (["--backend", "local", "--state-directory", "/dev/null/x", "gate.py"], 1, "Cannot write the run"),
    ],
)
def test_refusals(local, words, code, message):
    local.write("typo.py", "x = 1\nprint(x")
    local.write("uses_typo.py", "import typo")
    local.write(
        "scales.py", "from dask_oarnight import OARNightCluster\nc = OARNightCluster()\nc.adapt(maximum=9)"
    )
    result = local.oarnight("submit", *words, code=code)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not local.runs()


@pytest.mark.meets_dependencies
def test_with_no_batch_system_only_a_dry_run_works_and_a_prompt_is_sent_to_book(local):
    local.environment["PATH"] = local.environment["PATH"].partition(":")[0] + f":{local.inside}/bin"
    (local.directory / "bin").mkdir()
    (local.directory / "bin/sh").symlink_to("/bin/sh")
    assert "--backend local" in local.oarnight("submit", "gate.py", code=1).stderr
    prompt = """
import sys
from dask_oarnight import OARNightCluster, OARNightError, OARNightJob
with OARNightCluster(dry_run=True, nodes=8, cluster="gros", reservation="2035-01-08 19:00") as cluster:
    print(cluster, cluster.job_header, cluster.job_script(), OARNightJob(nodes=2).job_header, sep="\\n")
for options in ({"backend": "local"}, {"scheduler_cls": dict}):
    try:
        OARNightCluster(**options)
    except OARNightError as error:
        print(error)
"""
    output = local.run("python", "-c", prompt).stdout
    for expected in (
        *(
            "8 nodes from Mon 2035-01-08 19:00",
            "#OAR -l /nodes=8,walltime=13:55:00",
            "#OAR -r '2035-01-08 19:00:00'",
        ),
        *(
            "# interpreter: /",
            "\nexec /bin/sh ",
            "/nodes=2,",
            "OARNightCluster.book(",
            "custom scheduler_cls",
        ),
    ):
        assert expected in output
    assert not local.runs()


def test_plan_follows_the_policy_and_not_the_users_zone(local):
    flags = [
        "--backend",
        "local",
        "--policy",
        "grid5000",
        "--at",
        "2027-03-26 15:00",
        "--reservation",
        "weekend",
    ]
    window = local.json("plan", *flags, env={"TZ": "Asia/Tokyo"})
    assert (window["start"], window["end"]) == ("2027-03-26T19:00:00+01:00", "2027-03-30T08:55:00+02:00")
    assert (window["nodes"], window["site"]) == (1, "local")
    assert "Usage: dask oarnight plan" in local.run("dask", "oarnight", "plan", "--help").stdout


def test_the_limits_of_a_policy_keep_a_run_queued(local):
    local.configure(json.dumps({"jobqueue": {"oarnight": {"policy": ONE_AT_A_TIME}}}))
    first, second, far = (local.submit("", "--reservation", when) for when in ("+5h", "+6h", "+30h"))
    assert [(run["status"], run["reason"]) for run in local.json("status")] == [
        ("QUEUED", "The site takes reservations only 24 h ahead."),
        ("QUEUED", "You hold 1 waiting reservation, the most that the site allows."),
        ("BOOKED", None),
    ]
    local.oarnight("cancel", first)
    until(lambda: local.folder(second).history().status == "BOOKED")
    assert local.status(far)["status"] == "QUEUED"


def test_a_queued_run_fails_once_its_window_has_passed(simulated_oar):
    never = ONE_AT_A_TIME | {"max-reservations": 0}
    moment = datetime.fromtimestamp(simulated_oar.now + 600).astimezone().isoformat()
    folder = simulated_oar.book(policy=never, booking="reserve", reservation=moment, walltime="10m")
    assert refresh_status(folder).status == "QUEUED"
    simulated_oar.pass_time(1300)
    history = refresh_status(folder).history
    assert history.status == "FAILED"
    assert "Its window passed" in history.reason


def on_terminal(site, *words, env=None):
    """What a terminal of 80 columns receives."""
    reader, terminal = pty.openpty()
    command = site.command("oarnight", *words, env={"COLUMNS": 80, "TERM": "xterm", **(env or {})})
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal)
    os.close(terminal)
    with open(reader, "rb", buffering=0) as screen:
        try:
            while chunk := screen.read(4096):
                yield chunk.decode(errors="replace")
        except OSError:
            process.wait()


@pytest.mark.meets_dependencies
def test_listing_filtering_cancelling_and_cleaning(local):
    long_name = "a-name-that-is-far-too-long-for-any-column-of-the-table"
    first = local.submit("", *LATER, "--name", long_name, "--experiment", "one")
    second, third = (local.submit("", *LATER, "--experiment", "two", "--cluster", "gros") for _ in range(2))
    shutil.copytree(local.folder(first).path, broken := local.state / "runs/broken", symlinks=True)
    (broken / "run.json").write_text('{"format": 1')
    shutil.copytree(broken, newer := local.state / "runs/newer", symlinks=True)
    (newer / "run.json").write_text('{"format": 99}')

    listing = local.oarnight("status")
    assert [line.split()[0] for line in listing.stdout.splitlines()] == ["RUN", third, second, first]
    assert long_name in listing.stdout
    assert "broken/run.json" in listing.stderr
    assert "Upgrade dask-oarnight" in listing.stderr
    shutil.rmtree(broken), shutil.rmtree(newer)
    assert "\x1b[" in "".join(on_terminal(local, "status"))
    plain = "".join(on_terminal(local, "status", env={"NO_COLOR": 1}))
    assert "\x1b" not in plain
    assert max(map(len, plain.splitlines())) <= 80
    assert "gros: 2 BOOKED" in local.oarnight("status", "--group-by", "cluster").stdout
    assert [run["id"] for run in local.json("status", "--experiment", "o*")] == [first]
    completion = {"_OARNIGHT_COMPLETE": "bash_complete", "COMP_WORDS": "oarnight logs a-n", "COMP_CWORD": 2}
    assert long_name in local.oarnight(env=completion).stdout

    assert "There is no run 'nothing'" in local.oarnight("logs", "nothing", code=2).stderr
    assert "Still live" in local.oarnight("clean", "--yes", first, code=1).stderr
    assert {run["id"] for run in local.json("cancel", "--experiment", "two")} == {second, third}
    assert [run["id"] for run in local.json("status", "--status", "booked")] == [first]
    assert "Nothing to remove" in local.oarnight("clean", "--yes").stdout
    assert second in local.oarnight("clean", "--older-than", "0", code=1).stdout
    local.oarnight("clean", "--older-than", "0", "--yes")
    assert [run.id for run in local.runs()] == [first]


@pytest.mark.long
def test_watch_counts_down_then_shows_progress_and_logs_follow(local):
    script = """
        from distributed import Client
        import gate

        def step(number):
            number < 7 or gate.wait_for("go")

        print("\\x1b]0;title\\x07hello")
        client = Client()
        client.gather(client.map(step, range(10)))
        print("goodbye")
    """
    run = local.submit(script, "--reservation", "+12s", "--cores", 1)
    screen = ""
    follower = subprocess.Popen(
        local.command("oarnight", "logs", "-f", run), stdout=subprocess.PIPE, text=True
    )
    for chunk in on_terminal(local, "watch"):
        screen += chunk
        if re.search(r"step.*\d/10", screen):
            local.write("go")
    assert re.search(r"starts in \d+ s.*RUNNING.*left.*COMPLETED.*10/10", screen, re.DOTALL)
    assert follower.communicate()[0] == "\x1b]0;title\x07hello\ngoodbye\n"
    assert "\\x1b]0;title\\x07hello" in "".join(on_terminal(local, "logs", run))


def test_doctor_names_a_misspelt_key(local):
    local.configure("jobqueue: {oarnight: {waltime: 2}}")
    output = local.oarnight("doctor", "--backend", "local", code=1).stdout
    assert "'walltime'?" in output
    assert "batch system: local" in output
    local.configure("jobqueue: {oar: {memory: banana}}")
    assert "jobqueue.oar.memory" in local.oarnight("doctor", "--backend", "local", code=1).stdout


def test_bad_nodes_are_added_listed_and_cleared_by_hand(local):
    assert "Name the hosts" in local.oarnight("nodes", "add", code=2).stderr
    assert "not a host name" in local.oarnight("nodes", "add", "../x", code=2).stderr
    listing = local.oarnight(
        "nodes", "add", "gros-1", "gros-2", "--for", "2d", "--reason", "slow disk"
    ).stdout
    assert listing.count(": slow disk") == 2
    assert [node["host"] for node in local.json("nodes", "clear", "gros-1")] == ["gros-2"]
    assert "is not listed" in local.oarnight("nodes", "clear", "gros-1", code=2).stderr


def test_looking_at_a_run_while_it_runs_and_after(local):
    run = local.submit("import gate\nprint('hello')\ngate.mark('up')\ngate.wait_for('go')", "--cores", 1)
    local.await_file("up")
    link = local.oarnight("dashboard", "--print", run).stdout.strip()
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor)
    with pytest.raises(urllib.error.HTTPError, match="403"):
        browser.open(link.partition("?")[0])
    assert browser.open(link.replace("/status", "/health")).read() == b"ok"
    assert "still RUNNING" in local.oarnight("wait", "--timeout", 1, run, code=1).stderr
    assert "Wait for it to end" in local.oarnight("resume", run, code=1).stderr
    local.write("go")
    assert local.json("logs", "-f", run) == {"1/script.log": "hello\n"}
    for words, code, complaint in (
        (["logs", "--attempt", 2], 2, "only 1 attempt"),
        (["logs", "--node", "far-1"], 2, "It had local-1"),
        (["dashboard"], 1, "only while it is RUNNING"),
        (["resume"], 1, "has completed"),
        (["resume", "--failed"], 2, "not a sweep"),
        (["cancel", "--all"], 2, "in one way"),
        (["stauts"], 2, "Did you mean 'status'"),
    ):
        assert complaint in local.oarnight(*words, run, code=code).stderr
    assert local.json("report", "-o", "page.html", run) == {"report": str(local.directory / "page.html")}
    assert "ran on this site" in local.oarnight("fetch", run).stdout
