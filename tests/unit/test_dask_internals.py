"""Each private part of Dask that we use. A failure here means that a fallback is in force."""

import asyncio
from types import SimpleNamespace

import distributed.utils
import pytest
from distributed import Scheduler

from dask_oarnight.night import crew, dashboard
from dask_oarnight.night.reroute import Rerouter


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
    monkeypatch.setattr(crew.dask.config, "set", lambda settings: None)
    with pytest.warns(UserWarning, match="more slowly"):
        crew.use_running_forkserver()
