# @package _global_
# CISPO on MATH for Qwen2.5-7B. Only the loss is as published. See docs/recipes.md.
defaults:
  - override /model: qwen
  - override /dataset: math
  - override /dataset@eval.dataset: math500
  - override /trainer: cispo

trainer:
  memory: {zero_stage: 3}
