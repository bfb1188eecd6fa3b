# @package _global_
# TraceRL on MATH for LLaDA-8B. See docs/recipes.md.
defaults:
  - dream
  - override /model: llada

trainer:
  post_num: 4
