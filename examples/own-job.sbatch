#!/bin/bash
# Runs rlx inside a job of your own, on all the GPUs of its one node:
#
#   sbatch examples/own-job.sbatch model=sdar dataset=mbpp
#
# `rlx` must be on the PATH. For several nodes, use launcher=allocation instead.
#SBATCH --job-name=rlx
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --mem=400G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=USR2@600

# Warned by USR2, rlx saves its progress and exits with 75. The same command then continues the run.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" rlx launch "$@"
status=$?
if [[ $status == 75 && ${SLURM_RESTART_COUNT:-0} -lt 20 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
