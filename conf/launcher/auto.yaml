# Slurm where sbatch exists and we are not inside a job; otherwise this machine.
kind: auto
