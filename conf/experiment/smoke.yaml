# @package _global_
# Any model, dataset and trainer in miniature, to try a site before spending GPU hours on it.
epochs: 2

model:
  # Generated weights, of the chosen model's architecture. Their tokenizer has a token for each byte.
  path: null
  max_prompt_tokens: 4096

decoding:
  max_new_tokens: 16

rollout: {tasks: 4, group_size: 4, shards: 2}
eval: {every: 1, tasks: 4, samples: 1}

# Random weights solve nothing. This varies their rewards, so that the optimiser takes real steps.
reward:
  jitter: 0.01
trainer:
  lr: 1.0e-4
  steps_per_epoch: 2
  value: {path: null}
  preferences: {tasks: null, candidates: 4, reward_model: {path: null}}

judge:
  model: {path: null, max_prompt_tokens: 8192}
  max_new_tokens: 8

launcher:
  timeout_min: 20
  cpus_per_task: 1
  nodes: null
  gres: null
  gpus_per_task: null
  gpus_per_node: 0
  sample: {nodes: null, gres: null, gpus_per_task: null, gpus_per_node: null}
  judge: {nodes: null, gres: null, gpus_per_task: null, gpus_per_node: null}
  train: {nodes: null, gres: null, gpus_per_task: null, gpus_per_node: null}
