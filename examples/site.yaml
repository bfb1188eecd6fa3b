# Copy to ~/.config/rlx/site.yaml, or name it in RLX_SITE. Command-line settings win over these.
runs_dir: /shared/me/runs

launcher:
  account: my-lab
  partition: gpu
  setup:
    - module load cuda/12.8
  env:
    HF_HOME: /shared/me/huggingface
  # container: [apptainer, exec, --nv, /shared/images/rlx.sif]
  # python: /opt/venv/bin/python

  prepare: {partition: cpu, mem_gb: 16}
  grade: {partition: cpu, cpus_per_task: 16, mem_gb: 48}
  monitor: {partition: cpu}
  sample: {mem_gb: 64}
  train: {gpus_per_node: 8, cpus_per_task: 8, mem_gb: 400}
