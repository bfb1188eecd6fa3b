"""The ways to run a graph: as Slurm jobs, or resident on a fixed set of ranks."""
