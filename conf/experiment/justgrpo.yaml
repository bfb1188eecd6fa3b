# @package _global_
# JustGRPO on GSM8K: LLaDA-8B trains from left to right, and is evaluated in blocks. See docs/recipes.md.
defaults:
  - override /model: llada
  - override /dataset: gsm8k
  - override /trainer: justgrpo

epochs: 125

decoding:
  max_new_tokens: 256
  block_size: 1
  steps_per_block: 1
  strategy: low_confidence_static
  temperature: 1.0
  use_cache: false
  horizon: null

trainer:
  lr: 5.0e-6
  memory: {zero_stage: 3}

rollout: {tasks: 64, group_size: 16}

eval:
  samples: 1
  variants:
    static: {temperature: 0.0, block_size: 32, steps_per_block: 32}
    dynamic: null
