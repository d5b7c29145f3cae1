import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Importing dask-jobqueue writes a file in Dask's configuration folder, and the user's settings must not leak in.
_CONFIG = tempfile.TemporaryDirectory()
for name in [name for name in os.environ if name.startswith("DASK_")]:
    del os.environ[name]
os.environ["DASK_CONFIG"] = _CONFIG.name

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--shard", default="1/1", metavar="K/N", help="Run every Nth test, from the Kth.")


def pytest_configure(config):
    from support import preloading

    # By default xdist hands out long stretches, and one worker is left with the slow tests.
    if getattr(config.option, "maxschedchunk", 1) is None:
        config.option.maxschedchunk = 1
    preloading.start_again_with_observer(config)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules are never garbage, and each collection would go through them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_itemcollected(item):
    if "local" in item.fixturenames:
        item.add_marker("starts_commands")


def _leave_out(marker, config, items):
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(marker)])
    items[:] = [item for item in items if not item.get_closest_marker(marker)]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not os.path.exists("/dev/nvidiactl"):
        _leave_out("gpu", config, items)
    if not (config.option.file_or_dir or config.option.markexpr or config.option.keyword):
        _leave_out("long", config, items)
    shard, shards = map(int, config.getoption("shard").split("/"))
    items[:] = items[shard - 1 :: shards]


@pytest.fixture
def memory_path():
    """A temporary folder, in memory where possible, for tests that write and remove thousands of files."""
    with tempfile.TemporaryDirectory(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as path:
        yield Path(path).resolve()


@pytest.fixture
def local(tmp_path):
    """A user of the local back end."""
    from support.site import local_site

    from dask_oarnight.runs.states import LIVE

    site = local_site(tmp_path)
    yield site
    if any(run.history().status in LIVE for run in site.runs()):
        site.oarnight("cancel", "--all", code=None)


@pytest.fixture(scope="session")
def _oar_testbed():
    from support.oar import ComposeTestbed, OarTestbed

    with ComposeTestbed() if os.environ.get("OAR_TESTBED_HOSTS") == "containers" else OarTestbed() as testbed:
        yield testbed


@pytest.fixture
def testbed(_oar_testbed):
    """Real OAR, with no job."""
    _oar_testbed.reset()
    return _oar_testbed


@pytest.fixture
def oar(testbed):
    """Alice, on the frontend of real OAR."""
    return testbed.site()


@pytest.fixture
def laptop(testbed):
    """Carol, on a host that books at real OAR's frontend."""
    from support.laptop import hang_up, laptop_site

    yield laptop_site(testbed)
    hang_up(testbed)


def _simulation(system, monkeypatch, tmp_path):
    from support import simulation

    return simulation.Simulation(monkeypatch, tmp_path, getattr(simulation, system)())


@pytest.fixture
def simulated_oar(monkeypatch, tmp_path):
    return _simulation("Oar", monkeypatch, tmp_path)


@pytest.fixture
def simulated_slurm(monkeypatch, tmp_path):
    return _simulation("Slurm", monkeypatch, tmp_path)


@pytest.fixture(params=["Oar", "Slurm"])
def simulated(request, monkeypatch, tmp_path):
    return _simulation(request.param, monkeypatch, tmp_path)
