# @package _global_
# SDAR-1.7B learns from SDAR-8B on GSM8K's prompts. Only the loss is as published. See docs/recipes.md.
defaults:
  - override /model: sdar-1.7b
  - override /dataset: gsm8k
  - override /trainer: distill

trainer:
  teacher: {path: JetLM/SDAR-8B-Chat}

# No advantage is used, so a large group adds nothing that more tasks would not.
rollout: {group_size: 4}
