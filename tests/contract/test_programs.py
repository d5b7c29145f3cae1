"""Programs with no Dask, and ranks, on each back end."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from support import mpi
from support.site import ROOT, until

EXAMPLES = ROOT / "docs/examples"
on_real_servers = pytest.mark.parametrize("system", ["oar", "slurm"], indirect=True)


def test_each_rank_knows_its_place(system):
    site = system.site
    source = 'echo "$RANK $LOCAL_RANK $WORLD_SIZE $LOCAL_WORLD_SIZE $OMP_NUM_THREADS $OARNIGHT_NODE"'
    run = site.submit(source, "--nodes", 2, "--cores", 2, "--ranks-per-node", 2, name="run.sh")
    (attempt,) = site.finish(run)["attempts"]
    expected = [f"{rank} {rank % 2} 4 2 1 {attempt['nodes'][rank // 2]}\n" for rank in range(4)]
    assert [site.log(run, f"rank-{rank}") for rank in range(4)] == expected
    until(lambda: not system.live_jobs(), what=system.live_jobs)


@on_real_servers
def test_a_shell_script_runs_a_real_mpi_on_two_nodes(system):
    site = system.site
    mpi.build(site)
    site.stand_in("mpirun", 'exec mpirun.openmpi --bind-to none "$@"')
    source = (EXAMPLES / "mpi.sh").read_text()
    run = site.submit(source, "--nodes", 2, "--cores", 2, name="mpi.sh", args=["./ranks"])
    (attempt,) = site.finish(run)["attempts"]
    expected = sorted(f"{node.partition('.')[0]} 4 6" for node in attempt["nodes"] * 2)
    lines = [line for line in site.log(run).splitlines() if "list of known hosts" not in line]
    assert sorted(line.replace(".oar.test", "") for line in lines) == expected


# Attempts 1 and 2 each wait after two epochs, for the test to end them.
PACED = """
    import os, time
    import data_parallel, gate

    attempt, rank, save = int(os.environ["OARNIGHT_ATTEMPT"]), os.environ["RANK"], data_parallel.save

    def save_and_wait(state, path):
        save(state, path)
        gate.tally(f"saves-{rank}", state.get("done"))
        if attempt < 3 and state.get("done") == 2 * attempt:
            gate.mark(f"waiting-{attempt}-{rank}")
            if rank == "0":
                gate.wait_for("never")

    data_parallel.save = save_and_wait
    data_parallel.train()
"""


@pytest.fixture(scope="session")
def uninterrupted_weights(tmp_path_factory):
    """From PyTorch's own launcher."""
    import torch

    directory = tmp_path_factory.mktemp("torchrun")
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--rdzv-backend=c10d"]
    command = [*launcher, "--rdzv-endpoint=localhost:0", EXAMPLES / "data_parallel.py"]
    subprocess.run(command, cwd=directory, check=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    return torch.load(directory / "weights.pt")


def processes_of(run, role, *last_words):
    found = psutil.process_iter(["cmdline"])
    ours = (each for each in found if "dask_oarnight.night" in (each.info["cmdline"] or []))
    return [
        each
        for each in ours
        if re.search(rf" {role} \S+/{run} {' '.join(last_words)}$", " ".join(each.info["cmdline"]))
    ]


@on_real_servers
@pytest.mark.timeout(900)
def test_data_parallel_training_ends_with_the_weights_of_an_uninterrupted_run(system, uninterrupted_weights):
    import torch

    site = system.site
    site.write("data_parallel.py", (EXAMPLES / "data_parallel.py").read_text())
    run = site.submit(PACED, "--nodes", 2, "--cores", 2, "--ranks-per-node", 2, "--max-attempts", 3)
    for rank in range(4):
        site.await_file(f"waiting-1-{rank}")
    processes_of(run, "supervise", "1")[0].send_signal(signal.SIGUSR2)
    for rank in range(4):
        site.await_file(f"waiting-2-{rank}")
    started = site.folder(run).history().attempt(2).started
    (lost,) = set(started.hosts) - {started.control_node}
    (agent,) = processes_of(run, "agent", "2", lost)
    for process in (agent, *agent.children()):
        process.kill()

    status = site.finish(run)
    assert [attempt["status"] for attempt in status["attempts"]] == [
        "INTERRUPTED",
        "INTERRUPTED",
        "COMPLETED",
    ]
    assert f"{lost} is lost" in site.folder(run).history().attempt(2).reason
    assert site.lines("saves-3") == [*"123456", "None"]
    torch.testing.assert_close(
        torch.load(site.directory / "weights.pt"), uninterrupted_weights, rtol=0, atol=0
    )


@on_real_servers
def test_a_simulators_result_is_reused_whichever_node_computed_it(system):
    """The batch system gives the control node other variables than the rest."""
    script = """
        import subprocess
        from distributed import Client
        from dask_oarnight import current_run

        def simulate(number):
            return int(subprocess.check_output(f"sleep 0.2; echo {number}", shell=True))

        client = Client()
        client.wait_for_workers(2)
        client.gather(client.map(simulate, range(8)))
        if current_run().attempt == 1:
            current_run().interrupt("half way")
    """
    site = system.site
    run = site.submit(script, "--autosave", "--nodes", 2, "--cores", 1, "--max-attempts", 2)
    attempts = site.finish(run)["attempts"]
    assert attempts[1]["tasks"]["reused"] == 8, site.oarnight("status", run).stdout
