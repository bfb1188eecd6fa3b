# @package _global_
# SPG on Countdown. See docs/recipes.md.
defaults:
  - d1
  - override /trainer: spg

epochs: 1500
