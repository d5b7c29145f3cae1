"""Workers are forks of their node's one import of Dask, and as sound as new interpreters."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from support.site import until

from dask_oarnight.night.agent import environment
from dask_oarnight.options.request import Request
from dask_oarnight.runs.launcher import AGENT_DEFAULTS

BEFORE_SPAWN = "distributed.nanny.pre-spawn-environ."
LOOK = """
    import json, multiprocessing, os, random, signal, sys
    import numpy, psutil
    from distributed import Client
    import gate

    def look():
        import threadpoolctl

        worker = psutil.Process()
        server = worker.parent()
        return {
            "family": [worker.pid, server.pid, server.ppid()],
            "is a fork": worker.cmdline() == server.parent().cmdline(),
            "hash": hash("word"),
            "threads": [pool["num_threads"] for pool in threadpoolctl.threadpool_info()],
            "draws": [random.random(), numpy.random.random()],
            "main": hasattr(sys.modules["__main__"], "RunFolder"),
        }

    def use_a_fork_server():
        multiprocessing.current_process().daemon = False
        child = multiprocessing.get_context("forkserver").Process(target=int)
        child.start()
        child.join()
        return child.exitcode

    client = Client()
    client.wait_for_workers(2)
    seen = list(client.run(look).values())
    os.kill(seen[0]["family"][0], signal.SIGKILL)
    while len(seen) < 3:
        answers = client.run(look, on_error="ignore").values()
        seen += [new for new in answers if all(new["family"] != old["family"] for old in seen)]
    print(json.dumps([seen, client.submit(use_a_fork_server).result()]))
    gate.mark("looked")
    gate.wait_for("never")
"""


@pytest.mark.meets_dependencies
def test_forked_workers_are_sound_and_end_with_their_agent(local):
    # This one needs a new interpreter.
    local.configure("distributed: {nanny: {pre-spawn-environ: {PYTHONHASHSEED: 5}}}")
    run = local.submit(LOOK, "--cores", 2, "--processes", 2)
    local.await_file("looked")
    seen, exit_code = local.printed(run)
    word = subprocess.check_output([sys.executable, "-c", "print(hash('word'))"], env={"PYTHONHASHSEED": "5"})
    assert exit_code == 0
    assert len({draw for worker in seen for draw in worker.pop("draws")}) == 6
    families = [worker.pop("family") for worker in seen]
    assert seen == [{"is a fork": True, "hash": int(word), "threads": [1], "main": False}] * 3

    agent = psutil.Process(families[0][2])
    forks = agent.children(recursive=True)
    links = {connection.laddr for connection in psutil.net_connections() if connection.pid == agent.pid}
    assert links
    assert not [each for each in psutil.net_connections() if each.laddr in links and each.pid != agent.pid]
    agent.kill()
    assert "its agent died" in local.finish(run, "INTERRUPTED")["reason"]
    until(lambda: not any(fork.is_running() for fork in forks))


def test_a_resource_tracker_that_dies_during_the_imports_is_not_taken_for_the_fork_server(tmp_path):
    (tmp_path / "slow_import.py").write_text(
        "import psutil\n(tracker,) = psutil.Process().children()\ntracker.kill()\ntracker.wait()\n"
    )
    agent = """if True:
        import psutil
        from multiprocessing import forkserver
        from dask_oarnight.night.agent import fork_server

        fork_server._PRELOAD = "slow_import"
        fork_server.start(b"", private=())
        server = psutil.Process(forkserver._forkserver._forkserver_pid)
        print(server.cmdline() == psutil.Process().cmdline())
    """
    # The output ends only when every process that shares it has ended.
    result = subprocess.run([sys.executable, "-c", agent], cwd=tmp_path, capture_output=True, timeout=60)
    assert result.stdout == b"True\n", result.stderr


@pytest.mark.parametrize(
    ("given", "chosen", "expected", "starts_again"),
    [
        (AGENT_DEFAULTS, {}, {"PYTHONHASHSEED": "6640", "OMP_NUM_THREADS": "1"}, False),
        (AGENT_DEFAULTS, {"OMP_NUM_THREADS": 3}, {"OMP_NUM_THREADS": "3"}, False),
        (AGENT_DEFAULTS | {"PYTHONHASHSEED": "7"}, {"PYTHONHASHSEED": 8}, {"PYTHONHASHSEED": "7"}, False),
        (AGENT_DEFAULTS, {"MALLOC_TRIM_THRESHOLD_": None}, {"MALLOC_TRIM_THRESHOLD_": None}, True),
        (AGENT_DEFAULTS, {"LD_PRELOAD": "jemalloc.so"}, {"LD_PRELOAD": "jemalloc.so"}, True),
        pytest.param({}, {}, AGENT_DEFAULTS, True, id="the launcher of an earlier release"),
    ],
)
def test_the_agent_starts_again_only_for_what_a_fork_would_miss(
    monkeypatch, given, chosen, expected, starts_again
):
    folder, starts = SimpleNamespace(request=Request(), record=SimpleNamespace(task_size=None)), []
    settings = {BEFORE_SPAWN + name: value for name, value in chosen.items()}
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(os, "execv", lambda *command: starts.append(command))
    for _ in range(2):
        environment.prepare(folder, settings, 4, {})
    assert {name: os.environ.get(name) for name in expected} == expected
    assert len(starts) == starts_again
