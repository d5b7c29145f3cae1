"""Real python-grid5000, against a loopback server that replays captured replies."""

import json
import subprocess
import threading
from pathlib import Path

import pytest
from support.grid5000 import Server, node

from dask_oarnight.backends.base import Busy, Submission, TooManyReservations, Window
from dask_oarnight.backends.grid5000 import Grid5000Backend, translation
from dask_oarnight.backends.oar import OarBackend
from dask_oarnight.backends.oar.api import Unauthorized
from dask_oarnight.errors import BackendDown, BadInput, Elsewhere, Refused
from dask_oarnight.options import config
from dask_oarnight.planning.calendar import Period
from dask_oarnight.planning.policy import load_policy

CAPTURES = Path(__file__).parents[1] / "fixtures/grid5000-api"
JOBS = "/sites/nancy/jobs"
START = 1798480800
SITES = {
    "nancy": {
        "gros": ({}, [node(f"gros-{n}") for n in (1, 2, 3, 4)]),
        "grue": ({"queues": ["abaca", "admin"]}, [node("grue-1", fast="ib0", gpus=4)]),
        "arm": ({"exotic": True}, [node("arm-1", platform="riscv64")]),
        "rare": ({"exotic": True}, [node("rare-1", fast="ib0"), node("rare-2")]),
        "short": (
            {"queues": ["abaca"]},
            [node("short-1", fast="ib0") | {"supported_job_types": {"max_walltime": 14400}}],
        ),
        "new": ({"queues": ["testing"]}, [node("new-1")]),
    },
    "lyon": {"nova": ({}, [node("nova-1")])},
}


def captured(name):
    head, _, body = (CAPTURES / f"{name}.http").read_text().partition("\n\n")
    return int(head.split()[1]), json.loads(body) if "application/json" in head and body.strip() else body


@pytest.fixture
def api(tmp_path, monkeypatch):
    with Server(SITES) as server:
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        (tmp_path / ".python-grid5000.yaml").write_text(
            f"uri: {server.uri}\nusername: alice\npassword: 1234\ntimeout: 2"
        )
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def backend(api, tmp_path):
    made = Grid5000Backend(tmp_path)
    made.named_site = "nancy"
    return made


def request(**keywords):
    return config.resolve(keywords | {"dry_run": True}).request


def submit(backend):
    window = Window(START, START + 50100, (2,), "reserve")
    return backend.submit(
        Submission("oarnight-demo", ["true"], request(cluster="gros"), window, Path("/logs/b.log"))
    )


def test_a_granted_reservation(api, backend):
    api.replies["POST", JOBS] = captured("post-granted")
    assert submit(backend) == "1"
    body = api.seen[-1][2]
    assert (body["reservation"], body["resources"]) == ("2026-12-28 19:00:00", "/nodes=2,walltime=13:55:00")
    assert (body["properties"], body["directory"]) == ("cluster='gros'", "/logs")


OAR_REFUSALS = [
    ("post-refused-busy", Busy, "could run at 2026-12-29 08:56:01"),
    ("post-refused-admission-rule", TooManyReservations, "more than 2"),
    ("post-refused-past", Refused, "too old"),
    ("post-refused-too-many-nodes", Refused, "not enough resources"),
    ("post-bad-property", Refused, "nosuch"),
    ("post-bad-queue", Refused, "does not exist"),
    ("post-bad-directory", Refused, "cannot create"),
    ("post-type-night", Refused, "unknown job type"),
    ("post-top-level-walltime", Refused, "walltime"),
]


@pytest.mark.parametrize(
    ("name", "error", "words"),
    [
        *OAR_REFUSALS,
        *((f"oar-2.5.10/{name}", *rest) for name, *rest in OAR_REFUSALS),
        ("post-bad-date", Refused, "Syntax error"),
        ("post-bad-date-integer", Refused, "400"),
        ("post-anonymous", Unauthorized, "username and password"),
        ("post-unknown-identity", Unauthorized, "username and password"),
    ],
)
def test_each_captured_refusal_is_posted_once(api, backend, name, error, words):
    api.replies["POST", JOBS] = captured(name)
    with pytest.raises(Refused, match=words) as refusal:
        submit(backend)
    assert (refusal.type, len(api.seen)) == (error, 1)


@pytest.mark.parametrize(
    ("name", "is_error"),
    [(f"delete-{name}", False) for name in ("accepted", "already-ended", "unknown")]
    + [("delete-anonymous", True), ("delete-other-user", True)],
)
def test_deletions(api, backend, name, is_error):
    api.replies["DELETE", f"{JOBS}/5"] = captured(name)
    if is_error:
        with pytest.raises(Refused, match="403"):
            backend.cancel("5")
    else:
        backend.cancel("5")
    assert api.seen == [("DELETE", f"{JOBS}/5", None)]


def test_after_a_time_out_the_job_is_found_by_name_and_not_posted_again(api, backend):
    answered = threading.Event()
    api.replies["POST", JOBS] = lambda query, body: answered.wait(30) and None
    refused_earlier = captured("job-error-deleted")[1]
    jobs = [refused_earlier, captured("job-waiting-reservation")[1]]
    api.replies["GET", JOBS] = lambda query, body: (200, jobs * (query["name"] == "oarnight-demo"))
    try:
        assert submit(backend) == "1"
    finally:
        answered.set()
    assert [verb for verb, *_ in api.seen] == ["POST", "GET"]


def test_a_post_that_created_nothing_is_tried_once_more(api, backend, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    api.replies = {("POST", JOBS): (502, "Bad gateway"), ("GET", JOBS): (200, [])}
    with pytest.raises(BackendDown, match="502"):
        submit(backend)
    assert [verb for verb, *_ in api.seen].count("POST") == 2


def test_a_list_of_more_than_fifty_jobs(api, backend):
    waiting = captured("job-waiting-reservation")[1]
    api.replies["GET", JOBS] = 200, [waiting | {"uid": uid} for uid in range(130, 0, -1)]
    assert len(backend.own_jobs()) == 130
    assert [job.phase for job in backend.query(["3", "120", "999"]).values()] == [
        "waiting",
        "waiting",
        "unknown",
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("waiting-reservation", ("waiting", START, True, "INTERRUPTED")),
        ("waiting-batch", ("waiting", 1798197742, False, "INTERRUPTED")),
        ("running", ("running", 1798190538, False, "INTERRUPTED")),
        ("error-killed", ("ended", 1798190538, False, "CANCELLED")),
    ],
)
def test_jobs(name, expected):
    job = translation.job(captured(f"job-{name}")[1])
    assert (job.phase, job.start, job.is_reservation, job.status) == expected


def test_the_planning_and_an_anonymous_status_that_is_no_empty_platform(api, backend):
    api.replies["GET", "/sites/nancy/status"] = captured("status-site")
    availability = backend.availability(request(), Period(0, 1), ["gros-4.nancy.oar.test"])
    assert {host.name[:6]: len(host.parts[0]) for host in availability.hosts} == {
        "gros-1": 3,
        "gros-2": 1,
        "gros-3": 0,
    }
    assert (availability.cluster_cores, availability.blind, len(availability.own_jobs)) == (
        {"gros": 16},
        None,
        2,
    )
    assert not backend.availability(request(cluster="grue"), Period(0, 1), ()).hosts
    api.replies["GET", "/sites/nancy/status"] = captured("status-site-anonymous")
    assert "anonymous" in backend.availability(request(), Period(0, 1), ()).blind


@pytest.fixture(params=["grid5000", "oar"])
def either(request, backend, monkeypatch):
    if request.param == "grid5000":
        return backend
    monkeypatch.setattr(OarBackend, "_domain", ["fnancy", "nancy", "grid5000", "fr"])
    return OarBackend()


def test_defaults_follow_the_hardware(api, either):
    api.replies["GET", "/users/users/alice"] = 200, {"default_gga": "team"}
    api.replies["GET", "/users/groups/team"] = 200, {"access_level": "silver"}

    def settled(**keywords):
        made, _ = either.settle(request(**keywords))
        return made.queue, made.job_types, made.interface

    assert settled() == ("default", (), None)
    assert settled(cluster="grue") == ("abaca", (), "ib0")
    assert settled(cluster="rare") == ("default", ("exotic",), None)
    assert settled(cluster="grue", queue="production", interface="eth0") == ("production", (), "eth0")
    assert either.settle(request())[0].policy == {"access-level": "silver"}
    assert either.settle(request(policy="none"))[0].policy == "none"
    with pytest.raises(Refused, match="riscv64 and this interpreter is"):
        settled(cluster="arm")
    with pytest.raises(Elsewhere, match="site='lyon'"):
        settled(cluster="nova")
    with pytest.raises(Refused, match="Did you mean 'gros'"):
        settled(cluster="gross")


def test_two_clusters_may_not_share_their_fabric(either):
    settled, notes = either.settle(request(nodes="grue:1,short:1"))
    assert settled.interface is None
    assert "uses Ethernet" in notes[-1]


@pytest.mark.parametrize("properties", ["grue", "cluster=grue", " cluster = 'grue'"])
def test_a_short_form_names_its_cluster(either, properties):
    settled, _ = either.settle(request(properties=properties))
    assert (settled.cluster, settled.properties, settled.queue) == ("grue", None, "abaca")


def test_a_site_with_no_clusters_is_passed_over(api, either):
    api.replies["GET", "/sites"] = 200, [{"uid": name} for name in ("bordeaux", "lyon")]
    with pytest.raises(Elsewhere, match="site='lyon'"):
        either.settle(request(cluster="nova"))


def test_the_testing_queue_is_not_chosen_silently(either):
    assert "only in the testing queue" in either.settle(request(cluster="new"))[1][-1]


def test_a_nodes_longest_walltime_and_a_prioritys(either):
    settled, _ = either.settle(request(cluster="short"))
    assert load_policy(settled.policy).max_walltime == 4 * 3600
    with pytest.raises(Refused, match="4 h at most"):
        either.settle(request(cluster="short", walltime="5h"))
    settled, _ = either.settle(request(queue="p3", walltime="5h"))
    policy = load_policy(settled.policy, "grid5000").for_job(settled.queue, besteffort=False)
    assert (policy.night_rule, policy.max_walltime, "p3" in policy.batch_queues) == (False, 48 * 3600, True)
    assert "p1" not in policy.for_job("p1", besteffort=False).batch_queues


def test_nodes_of_another_architecture_take_their_own_python(either):
    either.settle(request(cluster="arm", python="/arm/bin/python"))
    assert either.has_foreign_nodes()
    either.settle(request(cluster="gros", python="/arm/bin/python"))
    assert not either.has_foreign_nodes()


@pytest.mark.parametrize("knows_frontend_users", [True, False])
def test_on_a_frontend_a_stale_password_is_only_a_note(api, monkeypatch, knows_frontend_users):
    monkeypatch.setattr(OarBackend, "_domain", ["fnancy", "nancy", "grid5000", "fr"])
    api.admits = lambda headers: knows_frontend_users and "Authorization" not in headers
    settled, notes = OarBackend().settle(request(cluster="grue"))
    assert settled.queue == ("abaca" if knows_frontend_users else "default")
    assert "Check username and password" in notes[-1]


def test_an_unknown_site(api, backend):
    backend.named_site = "nosuch"
    api.replies["GET", "/sites/nosuch/clusters"] = captured("site-unknown")
    with pytest.raises(Refused, match="no site 'nosuch'"):
        backend.settle(request())


@pytest.mark.parametrize(
    "content", [None, "", "password: 'hunter2\nuri: x", "- hunter2", "pasword: hunter2", "uri: hunter2"]
)
def test_a_broken_configuration_is_an_error_that_shows_no_password(
    api, backend, tmp_path, content, monkeypatch
):
    monkeypatch.setattr("grid5000.Grid5000", lambda **_: pytest.fail("A client was made."))
    path = tmp_path / ".python-grid5000.yaml"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(BadInput, match=r"python-grid5000\.yaml") as refusal:
        backend.own_jobs()
    assert "hunter2" not in str(refusal.value)


def test_text_survives_the_servers_shell_or_is_refused():
    script = translation.script(["printf", "%s", "/home/~/é '$x' \\n"])
    assert script.isascii()
    assert "/~/" not in script
    assert subprocess.check_output(["sh", "-c", script], text=True) == "/home/~/é '$x' \\n"
    with pytest.raises(BadInput, match="cannot carry"):
        translation.check(request(properties="host='$(id)'"))
