# @package _global_
# MADPO with fresh pairs in each of four iterations. See docs/recipes.md.
defaults:
  - madpo
  - override /trainer: madpo_iter

epochs: 4

# Four pairs a step: a task has up to four.
trainer: {steps_per_epoch: 130}
