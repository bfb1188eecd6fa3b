# @package _global_
# TraceRL on MATH with a value model, and a judge that scores the reasoning. See docs/recipes.md.
defaults:
  - trado_value
  - override /reward: process

epochs: 100

rollout: {tasks: 32, group_size: 16}

trainer:
  value: {gamma: 0.99}

judge:
  model: {path: Qwen/Qwen3-4B, architecture: qwen3}
