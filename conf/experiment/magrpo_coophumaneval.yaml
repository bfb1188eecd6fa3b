# @package _global_
# MAGRPO on problems that divide well between two authors. See docs/recipes.md.
defaults:
  - magrpo_humaneval
  - override /dataset: coophumaneval

# Six passes over the 66 training problems.
epochs: 36

dataset:
  train_split: null
  eval_split: "[:16]"

rollout: {tasks: 11}
trainer: {steps_per_epoch: 28}
eval: {every: 6}
