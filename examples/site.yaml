# Copy to ~/.config/rlx/site.yaml, or name it in RLX_SITE. Command-line settings win over these.
runs_dir: /shared/me/runs  # or $SCRATCH/runs

launcher:
  account: my-lab
  partition: gpu
  setup:
    # torch's default wheel is built for CUDA 13.0, and needs driver 580 or later. Match your own torch.
    - module load cuda/13.0
  env:
    HF_HOME: /shared/me/huggingface
  # container: [apptainer, exec, --nv, /shared/images/rlx.sif]
  # python: /opt/venv/bin/python

  prepare: {partition: cpu, mem_gb: 16}
  grade: {partition: cpu, cpus_per_task: 16, mem_gb: 48}
  monitor: {partition: cpu}
  sample: {mem_gb: 64}
  train: {gpus_per_node: 8, cpus_per_task: 8, mem_gb: 400, timeout_min: 4:00:00}

# Folders that graded programs need besides Python and the system's libraries.
# reward:
#   sandbox:
#     readable: [/opt/spack]
