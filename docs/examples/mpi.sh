#!/bin/bash
# Runs an MPI program on each core of each healthy node.
#
# oarnight submit --nodes 8 mpi.sh ./solver
set -eu
# Under OAR, Open MPI reaches the other nodes with oarsh. It knows Slurm and PBS by itself.
[ -z "${OAR_JOB_ID-}" ] || export OMPI_MCA_plm_rsh_agent=oarsh
mpirun --hostfile "$OARNIGHT_HOSTFILE" "$@"
