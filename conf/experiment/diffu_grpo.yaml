# @package _global_
# diffu-GRPO on Countdown. See docs/recipes.md.
defaults:
  - d1
  - override /trainer: diffu_grpo

trainer: {passes: 8}
