# @package _global_
# TraceRL on Prime Intellect's coding problems, on one node. See docs/recipes.md.
defaults:
  - trado
  - override /dataset: primeintellect
  - override /dataset@eval.dataset: livecodebench

reward:
  partial_credit: true
  zero_truncated: false

trainer:
  min_group_accuracy: 0.0
  max_group_accuracy: 1.0

rollout: {tasks: 64, group_size: 16, shards: 8}

launcher:
  train: {nodes: 1}
