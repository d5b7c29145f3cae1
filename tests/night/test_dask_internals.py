"""Each private part of Dask that we use: that it is there, and what happens when it is not."""

import asyncio
import operator
import subprocess
import sys
import warnings
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import dask.config
import distributed.comm
import distributed.utils
import pytest
import tornado.netutil
from distributed import Client, Nanny, Scheduler, Security, Worker, WorkerPlugin, get_worker
from distributed.comm import inproc
from distributed.core import Status, rpc
from tornado.httpclient import AsyncHTTPClient

from dask_oarnight import OARNightCluster, dask_internals
from dask_oarnight.dask_internals import outside_tasks
from dask_oarnight.night.scheduler import dashboard
from dask_oarnight.night.scheduler.main import workers_of_node
from dask_oarnight.night.scheduler.reroute import Rerouter
from dask_oarnight.night.script import attach
from dask_oarnight.options.request import Request
from dask_oarnight.transport.messages import Roster

QUIET = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
# An object of a Dask that has none of the parts.
CHANGED = SimpleNamespace


@pytest.fixture(autouse=True)
def no_unexpected_fallback(monkeypatch):
    monkeypatch.setattr(dask_internals, "fallbacks", [])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "With this version of Dask")
        yield


def falls_back(loss):
    return pytest.warns(UserWarning, match=f"With this version of Dask, .*{loss}")


def in_a_loop(test):
    return lambda: asyncio.run(test())


@asynccontextmanager
async def small_cluster(prepare=lambda scheduler: None):
    scheduler = Scheduler(host="127.0.0.1", **QUIET)
    prepare(scheduler)
    async with (
        scheduler,
        Worker(scheduler.address, name="a-1.site-0", **QUIET) as worker,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        yield scheduler, worker, client


async def fetch(port, path, **options):
    url = f"http://127.0.0.1:{port}{path}"
    return await AsyncHTTPClient().fetch(url, raise_error=False, follow_redirects=False, **options)


def test_the_flag_that_spares_the_agent_a_second_preload(monkeypatch):
    assert "_forkserver_preload_set" in distributed.utils.get_mp_context.__code__.co_names
    monkeypatch.setattr(dask.config, "set", lambda settings: None)
    monkeypatch.setattr(distributed.utils, "_forkserver_preload_set", False)
    dask_internals.use_running_forkserver()
    assert distributed.utils._forkserver_preload_set
    monkeypatch.delattr(distributed.utils, "_forkserver_preload_set")
    with falls_back("more slowly"):
        dask_internals.use_running_forkserver()


def test_a_forked_worker_need_not_read_the_systems_certificates(monkeypatch):
    worker = """
import asyncio, socket, ssl
import dask_oarnight.night.worker.forkserver_preload
from tornado.iostream import SSLIOStream

async def open_stream():
    SSLIOStream(socket.socket()).close()

ssl.SSLContext.load_default_certs = lambda *_: print("read them again")
asyncio.run(open_stream())
"""
    assert subprocess.check_output([sys.executable, "-c", worker], text=True) == ""
    dask_internals.read_system_certificates()
    monkeypatch.delattr(tornado.netutil, "_client_ssl_defaults")
    with falls_back("certificates"):
        dask_internals.read_system_certificates()


def test_a_nanny_passes_worker_kwargs_on_to_its_worker(tmp_path):
    async def limited():
        nanny = Nanny("tcp://127.0.0.1:1", local_directory=str(tmp_path))
        dask_internals.limit_worker_start(nanny, 7)
        nanny.status = Status.closed
        return nanny.worker_kwargs["death_timeout"], nanny.death_timeout

    assert asyncio.run(limited()) == (7, None)
    assert "worker_kwargs" in Nanny.instantiate.__code__.co_names
    with falls_back("death_timeout"):
        dask_internals.limit_worker_start(CHANGED(), 7)


def test_a_connection_that_times_out_is_told_by_its_wording():
    with pytest.raises(OSError, match="inproc") as caught:
        asyncio.run(distributed.comm.connect(inproc.new_address(), timeout=0.01))
    assert dask_internals.is_connect_timeout(caught.value)


def test_settings_reach_a_new_process():
    with dask.config.set({"mine": 3}):
        assert dask.config.collect_env(dask_internals.settings_as_environment())["mine"] == 3


@in_a_loop
async def test_a_worker_shows_its_tasks_takes_our_ops_and_closes_its_pages():
    def look_around():
        is_task = dask_internals.is_whole_task(sys._getframe(1))
        return is_task, dask_internals.running_tasks(get_worker())

    async with small_cluster() as (scheduler, worker, client):
        assert await client.submit(look_around, key="task") == (True, {"task"})
        assert await client.submit(lambda: look_around(), key="inner") == (False, {"inner"})
        dask_internals.add_handlers(worker, {"ours": lambda: 5})
        assert await scheduler.broadcast(msg={"op": "ours"}) == {worker.address: 5}
        assert (await fetch(worker.http_server.port, "/health")).code == 200
        dask_internals.stop_http(worker)
        with pytest.raises(ConnectionRefusedError):
            await fetch(worker.http_server.port, "/health")


@pytest.mark.parametrize(
    ("use", "loss"),
    [
        (dask_internals.stop_http, "web pages"),
        (dask_internals.running_tasks, "outlive its task"),
        (partial(dask_internals.add_handlers, handlers={}), "clean stop"),
        (lambda worker: outside_tasks.follow(worker, None) or None, "no task's saved result is reused"),
        (dask_internals.stay_open, "idle-timeout"),
        (dask_internals.stay_open, "shutdown"),
        (partial(dask_internals.add_plots, prefix="/"), "no plots"),
        (partial(dask_internals.accept_names, look_up=set), "name of a node"),
        (
            lambda scheduler: Rerouter(scheduler, Request(retry_elsewhere=2), None, print, print).install(),
            "another node",
        ),
        (lambda _: dask_internals.client_being_built(), "waits for ever"),
    ],
)
def test_a_missing_part_is_told_once_and_breaks_nothing(use, loss):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert use(CHANGED(name="changed", executor=None)) is None
    assert sum(loss in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("owner", "part", "loss"),
    [
        (distributed.comm, "connect", "given up"),
        (dask.config, "collect_env", "script's settings"),
        (sys, "modules", "saves fewer"),
        (Scheduler, "remove_worker", "same node"),
    ],
)
def test_the_probe_tells_of_a_part_that_has_changed(owner, part, loss):
    dask_internals.probe()
    other_modules = {name: module for name, module in sys.modules.items() if name != "dask._task_spec"}
    with falls_back(loss), mock.patch.object(owner, part, other_modules if owner is sys else lambda: None):
        dask_internals.probe()


@in_a_loop
async def test_the_scheduler_stays_open():
    with dask.config.set({"distributed.scheduler.idle-timeout": "1ms"}):
        async with small_cluster(dask_internals.stay_open) as (scheduler, _, client):
            await client.scheduler.terminate()
            for _ in range(3):
                scheduler.check_idle()
                await asyncio.sleep(0.02)
            assert scheduler.status == Status.running


@in_a_loop
async def test_the_dashboard_needs_its_token_and_is_off_if_it_cannot_be_protected():
    async with Scheduler(host="127.0.0.1", **QUIET) as scheduler:
        pages = dashboard.protect(scheduler, "t", "/", True)
        assert pages["path"] == "/status?token=t"
        assert (await fetch(pages["port"], "/status")).code == 403
        cookie = (await fetch(pages["port"], pages["path"])).headers["Set-Cookie"].partition(";")[0]
        assert (await fetch(pages["port"], "/status", headers={"Cookie": cookie})).code == 200
    stopped = []
    unknown = CHANGED(http_server=CHANGED(stop=lambda: stopped.append(True)), http_application=object())
    with falls_back("so it is off"):
        assert dashboard.protect(unknown, "t", "/", True) == {}
    assert stopped


@in_a_loop
async def test_a_nodes_name_stands_for_its_workers():
    def prepare(scheduler):
        dask_internals.accept_names(scheduler, partial(workers_of_node, scheduler))

    async with small_cluster(prepare) as (scheduler, _, client):
        early = [client.submit(abs, -1, workers=[name], pure=False) for name in ("a-2.site", "a-2")]
        async with Worker(scheduler.address, name="a-2.site-0", **QUIET) as wanted:
            await client.gather(early)
            data = await client.scatter([7], workers=["a-2.site"])
            assert set(wanted.data) == {future.key for future in [*early, *data]}
            assert list(await client.run(int, workers=["a-2"])) == [wanted.address]


@in_a_loop
async def test_a_failed_task_is_tried_on_another_node():
    def prepare(scheduler):
        rerouter = Rerouter(scheduler, Request(retry_elsewhere=2), None, print, print)
        scheduler.add_plugin(rerouter)
        rerouter.install()

    def fail_on_the_first_node():
        return operator.index(get_worker().name == "b-0" or None)

    async with (
        small_cluster(prepare) as (scheduler, bad, client),
        Worker(scheduler.address, name="b-0", **QUIET),
    ):
        assert await client.submit(fail_on_the_first_node, workers=[bad.address], allow_other_workers=True)
        with pytest.raises(TypeError):
            await client.submit(fail_on_the_first_node, workers=[bad.address], pure=False)


@in_a_loop
async def test_a_workers_removal_names_its_tasks():
    async with small_cluster() as (scheduler, worker, client):
        running = client.submit(asyncio.sleep, 1, key="task")
        while not scheduler.workers[worker.address].processing:
            await asyncio.sleep(0.01)
        await scheduler.remove_worker(worker.address, stimulus_id="test")
        events = (dask_internals.removed_worker("all", event) for _, event in scheduler.get_events("all"))
        assert [(address, set(keys)) for address, keys in filter(None, events)] == [
            (worker.address, {running.key})
        ]


@in_a_loop
async def test_a_worker_plugin_needs_no_client():
    async with small_cluster() as (scheduler, worker, _), rpc(scheduler.address) as remote:
        await dask_internals.register_worker_plugin(remote, WorkerPlugin(), "ours")
        assert "ours" in worker.plugins
        del scheduler.handlers["register_worker_plugin"]
        with falls_back("working directory"):
            await dask_internals.register_worker_plugin(remote, WorkerPlugin(), "ours")


def test_a_cluster_that_was_never_started_can_name_a_worker():
    with OARNightCluster(dry_run=True, backend="local", name="dry") as cluster:
        assert list(cluster.new_worker_spec()) == ["dry-0"]


def test_only_a_bare_client_of_the_run_stops_waiting_for_workers_that_were_not_granted(monkeypatch):
    stock, notes = Client.wait_for_workers, []

    async def main():
        async with small_cluster() as (scheduler, _, other):
            plan = SimpleNamespace(scheduler=scheduler.address)
            folder, roster = (
                SimpleNamespace(uses_autosave=False, request=SimpleNamespace(gpus=None)),
                Roster(connected=1, expected=1),
            )
            own = SimpleNamespace(plan=plan, folder=folder, note=notes.append, roster=lambda: roster)
            monkeypatch.setattr(attach, "session", lambda: own)
            monkeypatch.setattr(attach, "dask_security", lambda folder: Security())
            loader = {"distributed.client.security-loader": f"{attach.__name__}.security_for"}
            with dask.config.set(loader, scheduler_address=scheduler.address):
                async with Client(asynchronous=True) as bare:
                    with pytest.warns(UserWarning, match="waits for 5 workers, but goes on with the 1"):
                        await bare.wait_for_workers(5, timeout=2)
            with pytest.raises(asyncio.TimeoutError, match="1/5"):
                await other.wait_for_workers(5, timeout=0.05)

    asyncio.run(main())
    assert Client.wait_for_workers is stock
    assert len(notes) == 1
