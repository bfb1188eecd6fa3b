# @package _global_
# SmolLM2-135M becomes a block-diffusion model, by supervised training on a few GSM8K solutions. For a CPU.
defaults:
  - override /model: smollm-block
  - override /dataset: gsm8k
  - override /trainer: sft
  - override /launcher: local

epochs: 4

model:
  # Short questions have short solutions.
  max_prompt_tokens: 48
  prompt:
    format: chatml
    instructions: {math: "{question}"}

decoding:
  max_new_tokens: 64

rollout: {tasks: 8, shards: 1}

trainer:
  lr: 2.0e-4
  steps_per_epoch: 4

eval:
  every: 4
  tasks: 4

launcher:
  gpus_per_node: 0
  train: {gpus_per_node: null}
