import pytest
from support.attempts import Attempts


@pytest.fixture
def run(tmp_path, monkeypatch):
    attempts = Attempts(tmp_path)
    monkeypatch.chdir(attempts.home)
    return attempts
