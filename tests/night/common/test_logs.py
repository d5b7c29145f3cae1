"""``log_limit``: each log keeps its head and its tail, and says what was cut."""

import errno
import os

import pytest

from dask_oarnight.night.common.logs import Spool
from dask_oarnight.runs.paths import log_tail

LINES = b"".join(b"line %d\n" % number for number in range(700_000))


@pytest.fixture
def source(tmp_path):
    descriptor = os.open(tmp_path / "source", os.O_RDWR | os.O_CREAT | os.O_APPEND)
    yield descriptor
    os.close(descriptor)


@pytest.mark.parametrize("share", [10**4, 3 * 10**6, 2 * 10**7])
def test_head_and_tail(source, tmp_path, share):
    log, notes = tmp_path / "script.log", []
    spool = Spool(source, log, share, notes.append)
    for start in range(0, len(LINES), 10**6):
        os.write(source, LINES[start : start + 10**6])
        spool.copy()
        assert sum(path.stat().st_size for path in tmp_path.glob("script.*")) <= share
    spool.copy(is_over=True)
    content, is_cut = log.read_bytes(), share < len(LINES)
    assert (content[:100], content[-100:]) == (LINES[:100], LINES[-100:])
    assert (b"MB were cut here" in content, bool(notes), content != LINES) == (is_cut,) * 3
    assert len(content) <= share
    assert not log_tail(log).exists()
    assert spool.last_lines(1) == "line 699999"


def test_a_log_that_meets_a_quota_gives_its_room_back(source, tmp_path, monkeypatch):
    log, notes, append = tmp_path / "script.log", [], Spool._append

    def within_quota(spool, content):
        if log.exists() and log.stat().st_size + len(content) > 5 * 10**6:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")
        append(spool, content)

    monkeypatch.setattr(Spool, "_append", within_quota)
    spool = Spool(source, log, 10**9, notes.append)
    os.write(source, LINES)
    spool.copy()
    spool.copy(is_over=True)
    assert notes[0].startswith("The quota was full")
    assert log.stat().st_size < 2.2 * 10**6
    assert log.read_bytes().endswith(b"line 699999\n")


def test_the_tasks_flood_is_cut_and_the_scripts_output_is_not(local):
    source = """
        import os
        from distributed import Client

        def flood():
            print("first words")
            os.system("yes | head -c 30000000")
            print("last words")

        print("s" * 400_000)
        Client().submit(flood).result()
    """
    run = local.submit(source, "--cores", 1, "--log-limit", "1MB")
    (warning,) = local.finish(run)["warnings"]
    assert "log_limit" in warning
    assert sum(path.stat().st_size for path in local.folder(run).logs(1).iterdir()) <= 10**6
    assert local.log(run) == "s" * 400_000 + "\n"
    worker = local.log(run, "worker-local-1-0")
    assert worker.index("first words") < worker.index("MB were cut here") < worker.index("last words")
