import pytest
from support.simulation import Oar, Simulation, Slurm


@pytest.fixture
def oar(monkeypatch, tmp_path):
    return Simulation(monkeypatch, tmp_path, Oar())


@pytest.fixture
def slurm(monkeypatch, tmp_path):
    return Simulation(monkeypatch, tmp_path, Slurm())


@pytest.fixture(params=["oar", "slurm"])
def either(request):
    return request.getfixturevalue(request.param)
