# @package _global_
# MARLHF with fresh pairs and a fresh reward model in each of four iterations. See docs/recipes.md.
defaults:
  - marlhf
  - override /trainer: marlhf_iter

epochs: 104

decoding: {top_k: 0}

trainer:
  lr: 2.0e-5
  # About four groups a step.
  steps_per_epoch: 3
  preferences:
    # Two passes over the 130 training problems.
    every: 26
    reward_model: {batch_size: 4}
