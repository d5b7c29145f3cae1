"""The lowest limit on the way up, in both versions of cgroups."""

import pytest

from dask_oarnight.night.inspection import cgroups

VERSION_1 = {
    "own": "4:memory:/job/step\n2:cpu,cpuacct:/job/step\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712",
    "memory/job/memory.limit_in_bytes": "2000",
    "memory/job/step/memory.limit_in_bytes": "3000",
    "cpu/job/cpu.cfs_quota_us": "150000",
    "cpu/job/cpu.cfs_period_us": "100000",
    "cpu/job/step/cpu.cfs_quota_us": "-1",
    "cpu/job/step/cpu.cfs_period_us": "100000",
}
VERSION_2 = {
    "own": "0::/job/step\n",
    "job/memory.max": "3000",
    "job/memory.high": "2000",
    "job/step/memory.max": "max",
    "job/cpu.max": "150000 100000",
    "job/step/cpu.max": "max 100000",
}


@pytest.mark.parametrize("tree", [VERSION_1, VERSION_2])
def test_the_limit_that_binds(tmp_path, monkeypatch, tree):
    for name, content in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(cgroups, "_OWN", tmp_path / "own")
    monkeypatch.setattr(cgroups, "_MOUNTS", tmp_path)
    assert (cgroups.memory_limit(), cgroups.usable_cores(8), cgroups.usable_cores(1)) == (2000, 2, 1)
