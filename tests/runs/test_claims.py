import os
import time

import pytest
from support.site import until

from dask_oarnight.runs import claims


def test_one_holder_at_a_time_and_few_links_left(tmp_path):
    for _ in range(10):
        with claims.claim(tmp_path), pytest.raises(claims.Claimed), claims.claim(tmp_path, patience=0):
            pass
        assert not claims.is_claimed(tmp_path)
    assert len(os.listdir(tmp_path)) <= 4


@pytest.mark.parametrize(
    ("host", "pid", "age", "is_held"),
    [
        (claims.HOST, os.getpid(), 0, True),
        (claims.HOST, 2**22 + 1, 0, False),
        # A younger process has the holder's number.
        (claims.HOST, os.getpid(), 10**6, False),
        ("another", 1, claims.LIFETIME - 60, True),
        ("another", 1, claims.LIFETIME + 60, False),
    ],
    ids=["alive", "dead", "number reused", "renewed elsewhere", "stale elsewhere"],
)
def test_a_dead_holders_claim_is_passed_over(tmp_path, host, pid, age, is_held):
    since = time.time() - age
    (tmp_path / "1").symlink_to(f"{host} {pid} {since}")
    os.utime(tmp_path / "1", (since, since), follow_symlinks=False)
    assert claims.is_claimed(tmp_path) is is_held


def test_a_claim_lasts_as_long_as_its_holder_works(tmp_path, monkeypatch):
    with claims.claim(tmp_path, lifetime=1.5):
        taken = time.time()
        until(lambda: (tmp_path / "1").lstat().st_mtime > taken + 1.5)
        monkeypatch.setattr(claims, "HOST", "another")
        with pytest.raises(claims.Claimed), claims.claim(tmp_path, patience=0, lifetime=1.5):
            pass
    (tmp_path / "3").symlink_to("dead 1 0")
    os.utime(tmp_path / "3", (0, 0), follow_symlinks=False)
    with claims.claim(tmp_path, patience=0):
        assert claims.is_claimed(tmp_path)
