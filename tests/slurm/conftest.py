import pytest
from support.slurm import _ruled_testbed, _slurm_testbed, ruled_testbed, slurm_testbed  # noqa: F401


@pytest.fixture
def testbed(slurm_testbed):  # noqa: F811
    return slurm_testbed


@pytest.fixture
def slurm(testbed):
    """Alice, on the frontend of real Slurm."""
    return testbed.site()
