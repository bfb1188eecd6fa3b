# @package _global_
# TraceRL on MATH with a value model. See docs/recipes.md.
defaults:
  - trado
  - override /trainer: tracerl_value
