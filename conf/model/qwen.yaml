# @package _global_
# Qwen2.5, an autoregressive model. For Qwen3, set model.path and model.architecture=qwen3.
defaults:
  - override /trainer: grpo

model:
  name: qwen
  path: Qwen/Qwen2.5-7B-Instruct
  architecture: qwen2
  max_prompt_tokens: 784

decoding:
  max_new_tokens: 2000
  temperature: 1.0

rollout:
  tasks: 128
  group_size: 16
  shards: 8

eval:
  samples: 1
  variants:
    greedy: {temperature: 0.0}

launcher:
  default_train_gpus: 8
