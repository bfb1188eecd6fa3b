# A Slurm job or array for each stage. GPUs are held only while they are used.
kind: slurm
