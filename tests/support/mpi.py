"""A real MPI program, for a testbed's user."""

import subprocess
from pathlib import Path

# The testbeds' nodes share two cores, and one folder for shared memory.
SETTINGS = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_pml": "ob1", "OMPI_MCA_mpi_yield_when_idle": "1"}


def build(site):
    source = Path(__file__).with_name("ranks.c")
    flags = ["-Wall", "-Wextra", "-Werror"]
    subprocess.run(["mpicc.openmpi", *flags, source, "-o", site.directory / "ranks"], check=True)
    site.environment |= SETTINGS
