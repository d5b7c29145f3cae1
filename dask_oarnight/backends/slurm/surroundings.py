"""Slurm's variables as the user's code should find them, so that ``srun`` and ``mpiexec`` do the expected. Pure."""

import os
import re
import shutil
from collections.abc import Mapping

from dask_oarnight.backends.base import Variables

# Its srun adds the options of OARNIGHT_SRUN_OPTIONS. No variable of Slurm's names a step's node.
_WRAPPERS = os.path.join(os.path.dirname(os.path.abspath(__file__)), "wrappers")
# How our own tasks are laid out, and what a step is told of itself. srun and MPI would take them for the user's wishes.
_OURS = re.compile(
    r"SLURM_(NTASKS(_PER_NODE)?|NPROCS|TRES_PER_TASK|STEPID|STEP_(?!GPUS).*|CPU_BIND.*|SRUN_COMM_.*|LAUNCH_NODE_IPADDR"
    r"|EXPORT_ENV|MPI_TYPE|DISTRIBUTION|OVERLAP|WORKING_DIR|REMOTE_CWD|PMI.*)|PMIX?_(RANK|SIZE|FD|JOBID)"
)


def _wrapping(variables: Mapping[str, str], options: str) -> Variables:
    path = [folder for folder in variables.get("PATH", "").split(os.pathsep) if folder != _WRAPPERS]
    srun = shutil.which("srun", path=os.pathsep.join(path))
    if not srun:
        return {}
    return {
        "PATH": os.pathsep.join([_WRAPPERS, *path]),
        "OARNIGHT_SRUN": srun,
        "OARNIGHT_SRUN_OPTIONS": options,
        "OARNIGHT_SRUN_CPUS": variables.get("SLURM_CPUS_PER_TASK"),
    }


def of_the_script(variables: Mapping[str, str]) -> Variables:
    """As in a job that asks for nodes, and says nothing of tasks."""
    return {
        **dict.fromkeys(filter(_OURS.fullmatch, variables)),
        **(_wrapping(variables, "") if "SLURM_CPUS_PER_TASK" in variables else {}),
        "SLURM_NODELIST": variables["SLURM_JOB_NODELIST"],
        "SLURM_NNODES": variables["SLURM_JOB_NUM_NODES"],
        "SLURM_TASKS_PER_NODE": variables["SLURM_JOB_CPUS_PER_NODE"],
    }


def of_a_task(variables: Mapping[str, str], node: str, cores: int) -> Variables:
    """As in a job of that one node. Its steps run beside those of the other tasks."""
    return {
        **dict.fromkeys(filter(_OURS.fullmatch, variables)),
        **_wrapping(variables, f"--nodes=1 --nodelist={node} --overlap --cpu-bind=none"),
        **dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), node),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), "1"),
        **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"), str(cores)),
    }
