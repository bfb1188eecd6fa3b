# @package _global_
# VRPO for LLaDA-8B, on 64 pairs a step from GSM8K's rewards. See docs/recipes.md.
defaults:
  - override /model: llada
  - override /dataset: gsm8k
  - override /trainer: vrpo

trainer:
  lr: 5.0e-7
  steps_per_epoch: 1
  preferences: {every: 1, candidates: 8, pairs_per_task: 1}
  memory: {zero_stage: 3}

rollout: {tasks: 64}
