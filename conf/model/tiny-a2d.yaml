# @package _global_
# Qwen3-0.6B as a block-diffusion model (BD3LM), which trains on one GPU. See also model=tiny-a2d-mdlm.
defaults:
  - override /trainer: tracerl

model:
  name: tiny-a2d
  path: dllm-hub/Qwen3-0.6B-diffusion-bd3lm-v0.1
  architecture: a2d-qwen3-bd3lm
  max_prompt_tokens: 512

decoding:
  max_new_tokens: 256
  temperature: 0.8
  stop_at_end_of_turn: true
  block_size: 32
  steps_per_block: 32
  strategy: low_confidence_dynamic
  threshold: 0.9

trainer:
  shrink: 4

rollout:
  tasks: 32
  group_size: 8
  shards: 1

eval:
  samples: 1
  variants:
    static: {strategy: low_confidence_static, temperature: 0.0}
