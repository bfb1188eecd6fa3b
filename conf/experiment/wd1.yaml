# @package _global_
# wd1 on Countdown. See docs/recipes.md.
defaults:
  - d1
  - override /trainer: wd1

epochs: 425
rollout: {tasks: 8}
