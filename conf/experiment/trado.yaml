# @package _global_
# TraceRL on MATH, which made TraDo-4B of SDAR-4B. Add model=sdar-8b for TraDo-8B. See docs/recipes.md.
defaults:
  - override /model: sdar
  - override /dataset: math
  - override /dataset@eval.dataset: math500

reward:
  zero_truncated: true

trainer:
  min_group_accuracy: 0.2
  max_group_accuracy: 0.8
  post_num: 0
  memory: {zero_stage: 3, offload: true}

rollout: {shards: 32, concurrency: 256}

checkpoint:
  keep: {every: 10}

launcher:
  train: {nodes: 4}
