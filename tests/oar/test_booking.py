"""A script books a night on real OAR, and launches itself."""

import json
import re
import signal
import subprocess
from datetime import datetime, time, timedelta
from zoneinfo import ZoneInfo

import pytest
from support.oar import ALPHA, AWKWARD_FOLDER
from support.site import until

PARIS = ZoneInfo("Europe/Paris")
EXPERIMENT = """
    import json, os, socket, time
    from distributed import Client
    from dask_oarnight import OARNightCluster, current_run
    import model

    def work(_):
        time.sleep(0.1)
        return socket.gethostname(), model.version()

    def describe(dask_worker):
        disks = {os.stat(path).st_dev for path in (dask_worker.local_directory, current_run().scratch_directory)}
        has_own_scratch = os.stat(os.getcwd()).st_dev not in disks
        return dask_worker.name, dask_worker.memory_manager.memory_limit >> 20, has_own_scratch

    cluster = OARNightCluster(reservation="+9h", nodes="alpha:2,gamma:1", walltime="10m")
    with cluster, Client(cluster) as client:
        print(json.dumps({
            "results": sorted(set(client.gather(client.map(work, range(40))))),
            "threads": sum(client.nthreads().values()),
            "workers": sorted(client.run(describe).values()),
        }))
"""


def test_a_script_books_unlike_nodes_and_runs_as_it_was_with_no_ssh_to_the_frontend(oar, testbed):
    testbed.stop_logins()
    oar.write("model.py", "def version():\n    return 'booked'\n")
    oar.write("experiment.py", EXPERIMENT)
    receipt = oar.run("python", "-u", "experiment.py").stdout
    oar.write("experiment.py", "raise SystemExit('the live script ran')")
    oar.write("model.py", "this is not Python")
    assert not testbed.processes(hosts=["frontend"])
    (run,) = oar.runs()
    job_id = run.history().current.job_id
    for expected in (f"Booked run {run.id}", f"Job       {job_id}", f"oarnight cancel {run.id}", "/logs"):
        assert expected in receipt
    assert re.search(r"Start +\w{3} \d{4}-\d\d-\d\d [\d:]+ CES?T", receipt)

    testbed.bring_forward(job_id)
    status = oar.finish(run.id)
    hosts = [*ALPHA[:2], "gamma-1.oar.test"]
    # The control node keeps some of its memory for the scheduler and the script.
    shapes = zip(hosts, (4, 4, 2), (768, 1024, 1024), strict=True)
    workers = [[f"{host}-{index}", memory, True] for host, cores, memory in shapes for index in range(cores)]
    results = [[host, "booked"] for host in hosts]
    assert oar.printed(run.id) == {"results": results, "threads": 10, "workers": workers}
    assert (status["exit_code"], status["warnings"], status["attempts"][0]["nodes"]) == (0, [], hosts)
    testbed.assert_idle()
    assert testbed.sql(f"SELECT job_id, state FROM jobs WHERE job_name ~ '{run.id}'") == [
        f"{job_id}|Terminated"
    ]
    assert not (found := oar.tracebacks(run.id)), found
    assert run.report.exists()


def test_a_night_starts_at_the_sites_seven_whatever_the_users_zone(oar, testbed):
    oar.write("script.py")
    # Until 05:00, tonight is the night that is under way.
    day = (datetime.now(PARIS) - timedelta(hours=5)).date() + timedelta(1)
    planned = oar.json("plan", "--reservation", "tomorrow night", env={"TZ": "UTC"})["start"]
    run = oar.json("submit", "--reservation", "tomorrow night", "script.py", env={"TZ": "Asia/Tokyo"})
    job = testbed.job(run["attempts"][0]["job_id"])
    evening = datetime.combine(day, time(19), PARIS).timestamp()
    morning = datetime.combine(day + timedelta(1), time(8, 55), PARIS).timestamp()
    assert job["startTime"] == datetime.fromisoformat(planned).timestamp() == evening
    assert job["startTime"] + job["walltime"] == morning
    assert oar.json("cancel", run["id"])[0]["status"] == "CANCELLED"
    assert not testbed.live_jobs()


def test_the_repeated_hour_of_a_clock_change_is_booked_as_named(oar, testbed):
    year = datetime.now().year + 1
    sunday = next(day for day in range(25, 32) if datetime(year, 10, day).weekday() == 6)
    moment = f"{year}-10-{sunday}T02:30:00+01:00"
    run = oar.submit("", "--reservation", moment)
    assert testbed.job_of(oar.folder(run))["startTime"] == datetime.fromisoformat(moment).timestamp()


def test_awkward_text_stays_text_for_a_user_of_tcsh(testbed):
    site = testbed.site("carol", name=AWKWARD_FOLDER)
    arguments = ["two words", "it's", '"$HOME"', "é!x", "--json", "", "a\nb"]
    name = 'l\'essai "$USER"/é; rm'
    script = """
        import json, os, sys
        from distributed import Client
        with Client() as client:
            seen = sorted(set(client.run(lambda: os.environ["AWKWARD"]).values()))
            print(json.dumps({"argv": sys.argv, "cwd": os.getcwd(), "seen": seen, "workers": len(client.nthreads())}))
    """
    flags = ["--name", name, "--nodes", 2, "--cores", 1]
    run = site.submit(
        script, *flags, name="mon $script é's.py", args=arguments, env={"AWKWARD": "a'b\"$c\n!é"}
    )
    assert site.finish(run)["name"] == name
    expected = {
        "argv": ["mon $script é's.py", *arguments],
        "cwd": str(site.inside),
        "seen": ["a'b\"$c\n!é"],
        "workers": 2,
    }
    assert site.printed(run) == expected
    assert site.folder(run).history().current.booked.hook
    until(lambda: not testbed.live_jobs())


def test_an_oarcluster_script_needs_only_the_class_name_and_nodes(oar, testbed):
    oar.write(
        "old.py",
        """
        import json, os
        from distributed import Client
        from dask_oarnight import OARNightCluster

        cluster = OARNightCluster(
            queue="default", project="p1", cores=2, processes=2, memory="256GB", walltime="00:10:00",
            job_name="my job", interface="eth0", local_directory="/tmp", log_directory="logs", death_timeout=90,
            job_extra_directives=["-p cluster='beta'"], job_script_prologue=["# setup", "export LOADED=$(hostname)"],
            worker_extra_args=["--resources", "licence=1"], nodes=2, reservation="now",
        )
        cluster.scale(jobs=10)
        client = Client(cluster)
        client.wait_for_workers(20)
        workers = client.scheduler_info()["workers"].values()
        print(json.dumps({
            "names": sorted(worker["name"] for worker in workers),
            "memory": max(worker["memory_limit"] for worker in workers),
            "loaded": sorted({os.environ["LOADED"], *client.run(lambda: os.environ["LOADED"]).values()}),
            "licensed": client.submit(abs, -1, resources={"licence": 1}).result(),
        }))
        """,
    )
    oar.run("python", "old.py")
    (run,) = oar.runs()
    status = oar.finish(run.id)
    hosts = ["beta-1.oar.test", "beta-2.oar.test"]
    names = [f"{host}-{index}" for host in hosts for index in (0, 1)]
    assert oar.printed(run.id) == {"names": names, "memory": 2**30, "loaded": hosts, "licensed": 1}
    warnings = " ".join(status["warnings"])
    assert "more than a node has" in warnings
    assert "more than was granted" in warnings
    job = testbed.job(status["attempts"][0]["job_id"])
    assert (job["project"], len(job["assigned_resources"])) == ("p1", 4)
    assert (oar.directory / "logs" / f"oarnight-{run.id}").is_symlink()
    testbed.assert_idle()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--queue", "nope"], "The queue nope does not exist"),
        (["--job-types", "weekend"], "unknown job type: weekend"),
        (["--properties", "nope='x'"], "nope"),
    ],
)
def test_a_refusal_leaves_nothing(oar, testbed, flags, words):
    oar.write("script.py")
    result = oar.oarnight("submit", *flags, "script.py", code=1)
    assert words in result.stderr
    assert "Traceback" not in result.stderr
    assert not oar.runs()
    assert not testbed.live_jobs()


def test_a_refused_reservation_has_a_job_id_but_is_no_booking(oar, testbed):
    date = f"{datetime.now().year + 1}-06-01 12:00:00"
    testbed.as_user("bob", "oarsub", "-r", date, "-l", "nodes=6,walltime=1")
    oar.stand_in("oarstat", 'case "$*" in *gantt*) exit 1;; esac; exec /usr/bin/oarstat "$@"')
    oar.write("script.py")
    result = oar.oarnight("submit", "-v", "--reservation", date, "script.py", code=1)
    assert "OAR_JOB_ID=" in result.stderr
    assert f"KO (This reservation could run at {date[:11]}13:01:01)" in result.stderr.splitlines()[-1]
    assert not oar.runs()


def test_a_submitter_killed_halfway_leaves_a_job_that_status_finds_and_cancel_removes(oar, testbed):
    oar.stand_in("oarsub", '/usr/bin/oarsub "$@" >/dev/null; kill -KILL $PPID')
    oar.write("script.py")
    oar.oarnight("submit", "--reservation", "+5h", "script.py", code=None)
    (job_id,) = testbed.live_jobs()
    (run,) = oar.runs()
    assert run.history().current.job_id is None
    status = oar.status("last")
    assert (status["status"], status["attempts"][0]["job_id"]) == ("BOOKED", job_id)
    oar.oarnight("cancel", "last")
    assert not testbed.live_jobs()


def test_ctrl_c_during_the_submission_leaves_nothing_booked(oar, testbed):
    oar.stand_in("oarsub", f'/usr/bin/oarsub "$@" >/dev/null; kill -{signal.SIGINT:d} $PPID')
    script = """
        import signal
        from dask_oarnight import OARNightCluster
        signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored if pytest runs in the background
        OARNightCluster(reservation="+5h")
    """
    oar.write("script.py", script)
    assert "KeyboardInterrupt" in oar.run("python", "script.py", code=None).stderr
    until(lambda: not testbed.live_jobs(), 30)
    assert oar.status("last")["status"] == "CANCELLED"


def test_status_learns_from_oar_that_a_waiting_job_was_deleted(oar, testbed):
    # With a mail there is no hook, so that only status can find out.
    run = oar.submit("", "--reservation", "+5h", "--notify", "mail:alice@oar.test")
    (job_id,) = testbed.live_jobs()
    assert testbed.sql(f"SELECT notify FROM jobs WHERE job_id = {job_id}") == ["mail:alice@oar.test"]
    oar.run("oardel", job_id)
    until(lambda: not testbed.live_jobs())
    status = oar.status(run)
    assert (status["status"], status["reason"]) == (
        "CANCELLED",
        f"Job {job_id} was deleted with oardel by alice.",
    )


def test_a_failing_prologue_is_told_in_its_own_words(oar, testbed):
    run = oar.submit("", "--job-script-prologue", "echo 'no such module: cuda' >&2; exit 3")
    assert "no such module: cuda" in oar.finish(run, "FAILED")["reason"]


# A port that does not return Dask's greeting takes no request: neither to run code nor to give a result.
PORTS = """
    import asyncio, pwd, socket, ssl, tempfile
    from distributed.comm.registry import get_backend
    from dask_oarnight.transport import tls
    from dask_oarnight.transport import clear_comm

    rows = [line.split() for line in open("/proc/net/tcp")][1:]
    alices = [row[1].split(":") for row in rows if row[3] == "0A" and int(row[7]) == pwd.getpwnam("alice").pw_uid]
    listening = [(socket.inet_ntoa(bytes.fromhex(ip)[::-1]), int(port, 16)) for ip, port in alices]

    def answering(certificate=None):
        "The protocol of each call that is greeted. Without the run's certificate, the caller makes its own."
        with tempfile.NamedTemporaryFile("w") as own:
            print(tls.new_certificate("own"), file=own, flush=True)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            context.load_cert_chain(certificate or own.name)
        clear_comm._context = lambda _: context
        clear_comm.register()

        async def greet(protocol, ip, port):
            comm = await get_backend(protocol).get_connector().connect(f"{ip}:{port}", ssl_context=context)
            await comm.write(comm.handshake_info())
            assert "pickle-protocol" in await comm.read()
            return protocol

        async def call_all():
            calls = [greet(protocol, *place) for place in listening for protocol in ("tcp", "tls", "authtcp")]
            return await asyncio.gather(*(asyncio.wait_for(call, 5) for call in calls), return_exceptions=True)

        return [outcome for outcome in asyncio.run(call_all()) if isinstance(outcome, str)]
"""


@pytest.mark.parametrize(("flag", "protocol"), [("--encryption", "tls"), ("--no-encryption", "authtcp")])
def test_another_user_of_the_control_node_gets_nothing(oar, testbed, flag, protocol):
    script = """
        import json
        from distributed import Client
        from dask_oarnight import OARNightCluster
        import gate

        with OARNightCluster() as cluster, Client(cluster) as client:
            failed = client.submit(int, "hunter2-in-an-error")
            failed.exception()
            kept = client.scatter("hunter2-in-a-result", broadcast=True)
            gate.mark("up", json.dumps([cluster.scheduler_address, cluster.dashboard_link]))
            gate.wait_for("go")
    """
    run = oar.submit(script, "--cores", 2, flag, args=["hunter2-in-argv"], env={"TOKEN": "hunter2-in-env"})
    address, link = json.loads(oar.await_file("up"))
    folder = f"{oar.inside}-state/oarnight/runs/{run}"
    assert address.startswith(f"{protocol}://")
    snoop = testbed.site("bob")
    for site in (snoop, oar):
        site.write("ports.py", PORTS)
    snoop.write(
        "snoop.py",
        f"""
        import glob, json, os, urllib.error, urllib.request
        from ports import answering, listening

        def get(url):
            try:
                return urllib.request.urlopen(url, timeout=5).status
            except urllib.error.HTTPError as error:
                return error.code
            except Exception:
                return None

        def read(path):
            try:
                return open(path, errors="replace").read()
            except OSError:
                return ""

        urls = [f"http://{{ip}}:{{port}}" for ip, port in listening]
        pages = ["/status", "/info/main/workers.html", "/info/main/logs.html", "/json/identity.json", "/sitemap.json"]
        print(json.dumps({{
            "ports": len(listening),
            "http": sorted({{get(url + page) for url in urls for page in pages}} - {{None}}),
            "wrong token": get("{link.partition("=")[0]}=guess"),
            "dask": answering(),
            "folders": [os.access(path, os.R_OK) for path in ["{folder}", *glob.glob("/tmp/oarnight-*")]],
            "leaks": [path for path in glob.glob("/proc/[0-9]*/[ce][mn][dv]*") if "hunter2" in read(path)],
        }}))
        """,
    )
    seen = json.loads(
        testbed.as_user(
            "bob", *snoop.command("python", "snoop.py")[len(snoop.prefix) :], host="alpha-1"
        ).stdout
    )
    assert seen.pop("ports") >= 6
    assert seen == {
        "http": [403],
        "wrong token": 403,
        "dask": [],
        "folders": [False] * 3,
        "leaks": [],
    }
    assert "hunter2" not in testbed.as_user("bob", "oarstat", "-f").stdout

    # With the certificate, the same calls reach the scheduler, two nannies and two workers.
    call = f"from ports import answering; print(*answering('{folder}/tls.pem'))"
    command = oar.command("python", "-c", call)[len(oar.prefix) :]
    assert testbed.as_user("alice", *command, host="alpha-1").stdout.split() == [protocol] * 5

    # The owner, from the frontend, gets both the dashboard and a client.
    tunnel = subprocess.Popen(oar.command("oarnight", "dashboard", run), stdout=subprocess.PIPE, text=True)
    visit = f"""
import urllib.request as web
from dask_oarnight import Run
print(b"bokeh" in web.build_opener(web.HTTPCookieProcessor).open({tunnel.stdout.readline().strip()!r}).read())
print(Run.get("last").connect().submit(abs, -3).result())
"""
    assert oar.run("python", "-c", visit).stdout.split() == ["True", "3"]
    oar.write("go")
    oar.finish(run)
    assert "The job is ending" in tunnel.communicate(timeout=60)[0]
    testbed.assert_idle()
