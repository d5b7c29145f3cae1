"""srun and a real MPI inside our job, beside the same lines in a hand-written one."""

import pytest
from support import mpi

LINES = [
    "srun -N2 --ntasks-per-node=4 hostname",
    "srun hostname",
    "srun -n3 hostname",
    "mpiexec.openmpi --bind-to none ./ranks",
    "mpiexec.openmpi --bind-to none --map-by ppr:2:node ./ranks",
]


@pytest.mark.parametrize("flags", [[], ["--cores", 4]], ids=["whole nodes", "cores"])
def test_the_script_sees_the_whole_job(slurm, flags):
    mpi.build(slurm)
    slurm.write("lines.sh", "".join(f"{line} | sort\necho\n" for line in LINES))
    slurm.run("sbatch", "--wait", "-N2", "--exclusive", "--mem=0", "-o", "by-hand", "--wrap", "sh lines.sh")
    by_hand = (slurm.directory / "by-hand").read_text()
    assert [len(block.splitlines()) for block in by_hand.split("\n\n")] == [8, 2, 3, 8, 4, 0]

    script = """
        import subprocess
        from distributed import Client

        with Client():
            subprocess.run("sh lines.sh >ours 2>&1", shell=True, check=True)
    """
    slurm.finish(slurm.submit(script, "--nodes", 2, "--processes", 1, *flags))
    assert (slurm.directory / "ours").read_text() == by_hand


def test_a_command_stays_on_its_node_and_cores(slurm):
    mpi.build(slurm)
    slurm.write("meet.sh", 'touch "at-$1"; until [ "$(ls at-* | wc -l)" = 4 ]; do sleep 0.1; done; hostname')
    line = "{ hostname; srun -n1 sh meet.sh [1:5]; mpiexec.openmpi ./ranks; ./ranks; } >{UID}.seen"
    run = slurm.json("sweep", *slurm.flags, "--nodes", 2, "--cores-per-command", 2, "--", line)["id"]
    slurm.finish(run)
    seen = sorted(path.read_text() for path in slurm.directory.glob("*.seen"))
    assert seen == [f"{n}\n{n}\n{n} 2 1\n{n} 2 1\n{n} 1 0\n" for n in ("node1", "node1", "node2", "node2")]
