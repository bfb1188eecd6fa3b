# @package _global_
# GDPO on Countdown. See docs/recipes.md.
defaults:
  - d1
  - override /trainer: gdpo

epochs: 1250
trainer: {lr: 3.0e-7}
rollout: {tasks: 2, shards: 2}
