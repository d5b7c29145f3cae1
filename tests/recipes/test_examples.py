"""Each recipe's script, started by the command in its docstring, on fewer nodes."""

import ast
import json
import re
import shlex

import numpy as np
import pytest
import xarray
from support.site import ROOT

from dask_oarnight import Run

EXAMPLES = ROOT / "docs/examples"
# A worker's preload, which ends the first night after a number of such tasks.
DAWN = """
from distributed import WorkerPlugin
from dask_oarnight import current_run

class Dawn(WorkerPlugin):
    finished = 0

    def transition(self, key, start, finish, **_):
        self.finished += (start, finish) == ("executing", "memory") and {name!r} in str(key)
        if self.finished == {number} and current_run().attempt == 1:
            self.finished += 1
            current_run().interrupt("dawn")

async def dask_setup(worker):
    await worker.plugin_add(Dawn())
"""


def start(site, name, *changes, dawn=None, backend="local"):
    """``changes`` are pairs of old and new words of the command."""
    source = (EXAMPLES / name).read_text()
    site.write(name, source)
    command = ast.get_docstring(ast.parse(source)).splitlines()[-1]
    for old, new in changes:
        assert old in command
        command = command.replace(old, new)
    options = {"backend": backend, "reservation": "now", "walltime": "10m", "cores": 1}
    preload = [DAWN.format(name=dawn[0], number=dawn[1])] if dawn else []
    site.configure(
        json.dumps({"jobqueue": {"oarnight": options}, "distributed": {"worker": {"preload": preload}}})
    )
    site.run(*shlex.split(command))
    return sorted(site.runs(), key=lambda run: run.record.created)


def test_xarray_to_zarr_over_two_nights(local):
    values = np.random.default_rng(0).normal(size=(8, 40))
    heat = xarray.Dataset({"heat": (("time", "place"), values)}).chunk(time=4, place=1)
    heat.to_zarr(local.directory / "heat.zarr", consolidated=False)
    (run,) = start(local, "anomaly_to_zarr.py", ("--nodes 8", "--nodes 1"), dawn=("store", 10))
    first, second = local.finish(run.id)["attempts"]
    assert (first["status"], second["tasks"]["reused"] >= 10) == ("INTERRUPTED", True)
    written = xarray.open_zarr(local.directory / "anomaly.zarr", consolidated=False)
    np.testing.assert_allclose(written.heat, values - values.mean(axis=0))


def test_a_grid_search_and_a_study_go_on_where_they_stopped(local):
    (run,) = start(
        local,
        "tune.py",
        ("--nodes 4", "--nodes 1 --cores 2 --processes 1"),
        (" 50", " 4"),
        dawn=("accuracy", 13),
    )
    _, second = local.finish(run.id)["attempts"]
    # The grid's 12 fits, and trials beyond the 10 that Optuna draws at random.
    assert second["tasks"]["reused"] >= 12 + 13
    best = re.search(r"Best of 16: .* accuracy (.*)", local.log(run.id, attempt=2))
    assert float(best[1]) > 0.95


def test_each_hydra_variant_is_a_run(local):
    local.write("conf/variants.yaml", (EXAMPLES / "conf/variants.yaml").read_text())
    runs = start(local, "variants.py", ("0.01,0.1,0.3", "0.01,0.1 steps=3 booking.nodes=1"))
    losses = {local.finish(run.id)["name"]: Run(run).result() for run in runs}
    assert losses == pytest.approx({"rate-0.01": 64 * 0.98**6, "rate-0.1": 64 * 0.8**6})


def test_the_second_stage_takes_the_value_of_the_first(local):
    _, fit = start(local, "two_stages.py")
    assert local.finish(fit.id)["warnings"] == []
    np.testing.assert_allclose(Run(fit).result(), [2, -1])


def test_a_script_for_slurmcluster(local):
    (run,) = start(local, "was_slurmcluster.py")
    assert (local.finish(run.id)["warnings"], local.log(run.id)) == ([], "328350\n")


def test_on_oar_a_service_has_a_node_to_itself(oar):
    (run,) = start(oar, "service.py", ("--nodes 3", "--nodes 2"), backend="oar")
    oar.finish(run.id)
    started, log = run.history().current.started, oar.log(run.id)
    (other,) = set(started.hosts) - {started.control_node}
    assert f"The service is on {other}\n" in log
    tickets, workers = zip(*re.findall(r"ticket (\d+) on (.*)", log), strict=True)
    assert (sorted(map(int, tickets)), set(workers)) == (list(range(10)), {f"{started.control_node}-0"})


def test_a_config_keeps_the_values_that_its_resolvers_gave_by_day(local):
    local.write(
        "s.py",
        """
        import sys
        from omegaconf import OmegaConf
        from dask_oarnight import OARNightCluster

        def train(cfg):
            cfg.size = 5
            return OmegaConf.to_container(cfg, resolve=True)

        OmegaConf.register_new_resolver("now", lambda pattern: "2026")
        OmegaConf.register_new_resolver("pair", lambda x: [x, x])
        cfg = OmegaConf.create({"size": 1, "same": "${size}", "run": {"in": ["y${now:%Y}"], "two": "${pair:3}"}})
        options = {"backend": "local", "reservation": "now", "walltime": "10m", "python": sys.argv[1]}
        print(OARNightCluster.book(train, [cfg], **options).result())
        """,
    )
    printed = local.run("python", "s.py", local.leave_out_dask()).stdout
    assert printed.endswith("{'size': 5, 'same': 5, 'run': {'in': ['y2026'], 'two': [3, 3]}}\n")
