# @package _global_
# A tiny SDAR model learns to sort seven digits: a supervised warm start, then TraceRL. For two CPU cores.
defaults:
  - override /model: sdar
  - override /dataset: toy
  - override /launcher: local

epochs: 50

model:
  path: null
  tiny: {hidden_size: 128, layers: 4, mlp_size: 512, heads: 4, kv_heads: 2}
  prompt: {format: raw, system: null}

warm_start: {steps: 1000, batch_size: 32, lr: 1.0e-3, target_accuracy: 0.3, probe_every: 4}

decoding:
  max_new_tokens: 8
  strategy: low_confidence_static
  temperature: 0.3

rollout: {tasks: 48, group_size: 4, shards: 1}

trainer:
  lr: 2.0e-5
  steps_per_epoch: 6

eval:
  every: 10
  samples: 1
  variants:
    dynamic: null
    static: null
    greedy: {temperature: 0.0}

launcher:
  cpus_per_task: 1
  gpus_per_node: 0
  train: {gpus_per_node: null}
