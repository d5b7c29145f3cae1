"""Getting another process's stacks without harming it."""

import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from dask_oarnight.backends.pbs import PbsBackend
from dask_oarnight.night.inspection import stacks

SCRIPT = """
import ctypes, pathlib, sys, threading, typing
from dask_oarnight.night.inspection import stacks

def spin():
    print(flush=True)
    while True:
        typing.get_type_hints(stacks.take)

def hold_the_lock():
    libc = ctypes.PyDLL(None)
    libc.write(1, b"\\n", 1)
    libc.sleep(60)

stacks.allow(pathlib.Path("stack"))
assert threading.active_count() == 1
threading.Thread(target=globals()[sys.argv[1]]).start()
"""


@contextmanager
def running(directory, function):
    (directory / "script.py").write_text(SCRIPT)
    command = [sys.executable, directory / "script.py", function]
    with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


def take(directory):
    snapshot = SimpleNamespace(frozen=str, program=SimpleNamespace(directory=str(directory)))
    return " ".join(stacks.take(directory / "stack", snapshot).values())


def test_a_process_that_runs_python_gets_no_signal(tmp_path, monkeypatch):
    with running(tmp_path, "spin"), monkeypatch.context() as patch:
        patch.setattr(stacks, "_PATIENCE", 30)
        patch.setattr(os, "kill", lambda *_: pytest.fail("The handler could crash it."))
        for _ in range(5):
            assert "in spin" in take(tmp_path)


def test_a_process_is_seen_while_compiled_code_holds_the_lock(tmp_path):
    with running(tmp_path, "hold_the_lock"):
        assert "in hold_the_lock" in take(tmp_path)


def test_a_cancellation_on_pbs_writes_no_stacks(tmp_path):
    with running(tmp_path, "spin") as process:
        process.send_signal(PbsBackend.cancel_signal)
        assert "in spin" in take(tmp_path)
    assert (tmp_path / "stack").read_text().count("Current thread") == 1


def test_nothing_is_written_to_a_process_that_has_taken_the_number(tmp_path):
    with (tmp_path / "data").open("w") as data:
        (tmp_path / "stack").write_text(f"{os.getpid()} 1 {data.fileno()} 0\n")
        assert take(tmp_path) == ""
    assert (tmp_path / "data").read_text() == ""


@pytest.mark.skipif(sys.platform != "linux", reason="It needs Linux's scheduler.")
def test_a_short_script_cannot_end_before_the_answering_thread_has_begun(tmp_path):
    """Python before 3.11.6 then crashes as it ends."""
    script = """
import os, pathlib, sys
from dask_oarnight.night.inspection import stacks

# As on a busy node, a new thread gets no core until this one waits.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
for threads in range(2, 12):
    stacks.allow(pathlib.Path("stack"))
    assert len(sys._current_frames()) == threads
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
