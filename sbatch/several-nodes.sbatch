#!/bin/bash
# One run on several nodes:  sbatch --nodes=8 sbatch/several-nodes.sbatch my.yaml [key=value ...]
# Activate rankshift's environment first. Of the config's slurm section, only retries and min_nodes count.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --ntasks-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=02:00:00
#SBATCH --output=rankshift-%j.out
# Five minutes before the limit, the job saves and goes back to the queue.
#SBATCH --signal=USR2@300 --requeue --open-mode=append
# The job outlives a lost node. Keep this only together with batch-loop, which guards against its trap.
#SBATCH --no-kill

# If tensors take a slow network, name the fast one: export NCCL_SOCKET_IFNAME=ib0
# This makes srun start the ranks again after a failure.
eval "$(rankshift batch-loop "$@")"
# With Open MPI, use --mpi=pmix. `rankshift doctor` checks the choice.
srun --mpi=pmi2 --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" rankshift run "$@"
