"""Each private part of Dask that we use. A failure here means that a fallback is in force."""

import asyncio
from types import SimpleNamespace

import distributed.utils
import pytest
from distributed import Client, Nanny, Scheduler, Worker

from dask_oarnight.night.agent import node_workers
from dask_oarnight.night.scheduler import dashboard, node_names
from dask_oarnight.night.scheduler.reroute import Rerouter


def with_scheduler(check):
    async def main():
        async with Scheduler(host="127.0.0.1", dashboard=False, dashboard_address="127.0.0.1:0") as scheduler:
            return check(scheduler)

    return asyncio.run(main())


def test_the_handler_of_failed_tasks_can_be_wrapped():
    assert with_scheduler(lambda scheduler: Rerouter(scheduler, 2, print).install())
    assert not Rerouter(SimpleNamespace(stream_handlers={}), 2, print).install()


def test_the_dashboard_can_be_guarded_and_is_off_otherwise():
    assert with_scheduler(lambda scheduler: dashboard.guard(scheduler, "t", "/", True)) == "/status?token=t"
    stopped = []
    unknown = SimpleNamespace(
        http_server=SimpleNamespace(stop=lambda: stopped.append(True)), http_application=object()
    )
    with pytest.warns(UserWarning, match="so it is off"):
        assert dashboard.guard(unknown, "t", "/", True) is None
    assert stopped


def test_the_flag_that_spares_the_agent_a_second_preload(monkeypatch):
    assert "_forkserver_preload_set" in distributed.utils.get_mp_context.__code__.co_names
    monkeypatch.delattr(distributed.utils, "_forkserver_preload_set")
    monkeypatch.setattr(node_workers.dask.config, "set", lambda settings: None)
    with pytest.warns(UserWarning, match="more slowly"):
        node_workers.use_running_forkserver()


def test_a_nodes_name_stands_for_its_workers():
    async def main():
        quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        async with Scheduler(host="127.0.0.1", **quiet) as scheduler:
            assert node_names.install(scheduler)
            async with (
                Worker(scheduler.address, name="a-1.site-0", **quiet),
                Client(scheduler.address, asynchronous=True) as client,
            ):
                names = ["a-2.site", "a-2"]
                early = [client.submit(abs, -1, workers=[name], pure=False) for name in names]
                async with Worker(scheduler.address, name="a-2.site-0", **quiet) as wanted:
                    await client.gather(early)
                    data = await client.scatter([7], workers=["a-2.site"])
                    assert set(wanted.data) == {future.key for future in [*early, *data]}
                    assert list(await client.run(int, workers=["a-2"])) == [wanted.address]

    asyncio.run(main())
    assert not node_names.install(SimpleNamespace())


def test_a_nanny_passes_worker_kwargs_on_to_its_worker():
    assert "worker_kwargs" in Nanny.instantiate.__code__.co_names
