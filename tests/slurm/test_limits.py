"""A full home and a cgroup's limit, which only root can set up. The runs are on the local back end."""

import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest
from support.site import local_site, until

GROW = "held = [b'x' * 10**7 for _ in range(200)]"


@pytest.fixture
def small_home(tmp_path):
    """The project and the runs share 60 MB."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=60m", "small", tmp_path], check=True)
    yield local_site(tmp_path)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_stage_out_into_a_home_that_is_too_small(small_home):
    source = """
        from dask_oarnight import current_run
        (out := current_run().scratch_directory / "out").mkdir()
        for number in range(10):
            (out / str(number)).write_bytes(bytes(10**7))
    """
    run = small_home.submit(source, "--cores", 1, "--stage-out", "out")
    assert "No space left on device" in small_home.finish(run, "FAILED")["reason"]
    assert {path.stat().st_size for path in (small_home.directory / "out").iterdir()} == {10**7}


def test_logs_leave_room_for_the_result(small_home):
    source = """
        from distributed import Client

        def talk(number):
            print("x" * 10**7)

        client = Client()
        client.gather(client.map(talk, range(10)))
        for number in range(10):
            talk(number)
        open("result", "wb").write(bytes(30 * 10**6))
    """
    small_home.finish(small_home.submit(source, "--cores", 1))
    assert (small_home.directory / "result").stat().st_size == 30 * 10**6


def test_a_script_that_fills_the_home_is_told_so(small_home):
    run = small_home.submit(
        "import os\nos.system('cat /dev/zero >filler')\nraise KeyError('result')", "--cores", 1
    )
    reason = small_home.finish(run, "FAILED")["reason"]
    assert re.match(r"The script failed with KeyError: 'result'\. The disk was full at", reason)
    assert "Once there is room" in small_home.oarnight("status", run).stdout


@pytest.fixture
def in_a_cgroup():
    """Flags that put a job in a cgroup of 900 MB, below this process's own."""
    (own,) = re.findall(r":memory:(.*)", Path("/proc/self/cgroup").read_text())
    group = Path(f"/sys/fs/cgroup/memory{own}/oarnight-{os.getpid()}")
    group.mkdir()
    (group / "memory.limit_in_bytes").write_text(str(900 * 10**6))
    (group / "memory.swappiness").write_text("0")
    yield ["--cores", 1, "--job-script-prologue", f"echo $$ >{group}/cgroup.procs"]
    until(lambda: not any(map(psutil.pid_exists, map(int, (group / "cgroup.procs").read_text().split()))))
    group.rmdir()


@pytest.mark.parametrize(
    ("source", "victim"),
    [
        (GROW, "The script"),
        (
            f"from distributed import Client\nClient().submit(exec, {GROW!r}, key='grow-1').result()",
            "task grow-1,",
        ),
        (None, "Command 1, on local-1,"),
    ],
)
def test_a_kill_by_a_cgroup_is_called_that(in_a_cgroup, local, source, victim):
    local.configure("distributed: {scheduler: {allowed-failures: 0}, worker: {memory: {terminate: false}}}")
    if source:
        run = local.submit(source, *in_a_cgroup)
    else:
        run = local.json("sweep", *local.flags, *in_a_cgroup, "--", "python", "-c", GROW.replace("[", r"\["))[
            "id"
        ]
    reason = local.finish(run, "FAILED")["reason"]
    assert f"{victim} was killed by the kernel for lack of memory" in reason
    assert "the job's cgroup allows 900.0 MB" in reason
    assert "It needs more memory" in local.oarnight("status", run).stdout
