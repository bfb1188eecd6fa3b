# @package _global_
# EBPO on MATH for SDAR-4B, with the settings of DARE's reimplementation. See docs/recipes.md.
defaults:
  - override /model: sdar
  - override /dataset: math
  - override /dataset@eval.dataset: math500
  - override /trainer: ebpo

model: {max_prompt_tokens: 512}
decoding: {max_new_tokens: 2048, top_k: 50}

trainer:
  lr: 5.0e-7
  weight_decay: 0.01
  memory: {zero_stage: 3}

rollout: {tasks: 16, group_size: 8}
