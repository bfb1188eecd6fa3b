# @package _global_
# LLaDA, a full-attention diffusion model, with TraceRL's published settings.
defaults:
  - override /trainer: tracerl

epochs: 50

model:
  name: llada
  path: GSAI-ML/LLaDA-8B-Instruct
  architecture: llada
  max_prompt_tokens: 512
  prompt:
    format: llada
    instructions:
      math: "Solve this problem, and give the final answer in \\boxed{}.\n{question}"

decoding:
  max_new_tokens: 512
  temperature: 0.8
  block_size: 32
  steps_per_block: 32
  strategy: low_confidence_dynamic
  threshold: 0.95
  use_cache: true
  horizon: 128

trainer:
  shrink: 8
  post_num: 4

rollout:
  tasks: 56
  group_size: 8
  shards: 8

eval:
  samples: 3
  variants:
    static: {strategy: low_confidence_static, temperature: 0.1}
    dynamic: {strategy: low_confidence_dynamic, temperature: 0.1}

launcher:
  default_train_gpus: 8
