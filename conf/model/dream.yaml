# @package _global_
# Dream, a full-attention diffusion model, with TraceRL's published settings.
defaults:
  - override /trainer: tracerl

epochs: 50

model:
  name: dream
  path: Dream-org/Dream-v0-Instruct-7B
  architecture: Dream
  max_prompt_tokens: 512
  prompt:
    format: chatml
    system: You are a helpful assistant.
    instructions:
      math: "Solve this problem, and give the final answer in \\boxed{}.\n{question}"

decoding:
  max_new_tokens: 1600
  temperature: 0.8
  top_p: 0.9
  top_k: 50
  block_size: 32
  steps_per_block: 32
  strategy: low_confidence_static
  threshold: 0.95
  use_cache: true
  horizon: 128

trainer:
  shrink: 8
  post_num: 0

rollout:
  tasks: 56
  group_size: 8
  shards: 8

eval:
  samples: 3
  variants:
    static: {strategy: low_confidence_static, temperature: 0.1, top_p: 0.95, top_k: 40}
    dynamic: {strategy: low_confidence_dynamic, temperature: 0.1, top_p: 0.95, top_k: 40, block_size: 4, steps_per_block: 4}

launcher:
  default_train_gpus: 8
