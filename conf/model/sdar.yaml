# @package _global_
# SDAR, a block-diffusion model. Other sizes: model=sdar-1.7b and model=sdar-8b.
defaults:
  - override /trainer: tracerl

model:
  name: sdar
  path: JetLM/SDAR-4B-Chat
  architecture: sdar
  max_prompt_tokens: 784
  prompt:
    format: chatml

decoding:
  max_new_tokens: 2000
  temperature: 1.0
  block_size: 4
  steps_per_block: 4
  strategy: low_confidence_dynamic
  threshold: 0.9

rollout:
  tasks: 128
  group_size: 32
  shards: 8

eval:
  samples: 3
  variants:
    dynamic: {strategy: low_confidence_dynamic, top_k: 0}
    static: {strategy: low_confidence_static, top_k: 1}

launcher:
  default_train_gpus: 8
