# @package _global_
# TraceRL on MATH for Dream-7B. See docs/recipes.md.
defaults:
  - trado
  - override /model: dream

rollout: {concurrency: 2}
