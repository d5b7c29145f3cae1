import pytest
from support import preloading
from support.attempts import Attempts


@pytest.fixture
def run(tmp_path, monkeypatch):
    attempts = Attempts(tmp_path)
    monkeypatch.chdir(attempts.home)
    monkeypatch.setenv("LD_PRELOAD", preloading.VARIABLES["LD_PRELOAD"])
    return attempts
