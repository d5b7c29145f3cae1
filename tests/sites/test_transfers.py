"""What travels between a laptop and a site arrives whole, or is an error."""

import io
import sys
from types import SimpleNamespace

import pytest
from support.simulation import Simulation, Slurm

from dask_oarnight.errors import BackendDown
from dask_oarnight.options import config
from dask_oarnight.runs import events
from dask_oarnight.runs.states import Status
from dask_oarnight.sites import server, shipment
from dask_oarnight.sites.ssh import Frontend


@pytest.mark.parametrize("blocks", [0, 1, 3.5, 4, 6, 8])
def test_an_archive_that_ends_early_is_an_error(tmp_path, blocks):
    for name in "ab":
        (tmp_path / name).write_text(name * 400)
    archive = io.BytesIO()
    shipment.pack([str(tmp_path / name) for name in "ab"], archive)
    root = tmp_path / "root"
    with pytest.raises(BackendDown, match="ended early"):
        shipment.unpack(io.BytesIO(archive.getvalue()[: int(blocks * 512)]), str(root))
    assert {path.stat().st_size for path in root.rglob("*") if path.is_file()} <= {400}
    assert len(shipment.unpack(io.BytesIO(archive.getvalue()), str(root))) == 2


@pytest.mark.parametrize(
    "script", ["""echo 'oarnight-answer {"answer": 1}'; exit 1""", "printf 'oarnight-answer {'"]
)
def test_an_answer_that_ends_early_is_an_error(monkeypatch, script):
    monkeypatch.setattr(Frontend, "ssh", lambda self, command: ["sh", "-c", script])
    with pytest.raises(BackendDown, match="ended early"):
        Frontend("nancy", "nancy").ask("fetch")


def test_new_code_reaches_a_run_that_is_queued(monkeypatch, tmp_path):
    simulation = Simulation(monkeypatch, tmp_path, Slurm())
    folder = simulation.book()
    folder.journal("day").record(events.Vanished(attempt=1, status=Status("INTERRUPTED"), reason="Killed."))
    archive = io.BytesIO()
    shipment.pack([__file__], archive)
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(archive.getvalue())))
    with config.dask_config().set({"jobqueue.oarnight.state-directory": None}):
        server.Site(str(simulation.state)).resume(folder.id, update_code=True)
    assert (simulation.state / f"work/{folder.id}/root{__file__}").exists()
