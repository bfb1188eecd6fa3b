# One Slurm job for the whole run. Models stay in memory, and it requeues itself at the time limit.
kind: allocation
