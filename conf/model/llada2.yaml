# @package _global_
# LLaDA2.0-mini, a block-diffusion mixture of experts: 16.3B parameters, of which a token uses 1.4B.
defaults:
  - override /trainer: tracerl

model:
  name: llada2
  path: inclusionAI/LLaDA2.0-mini
  architecture: llada2_moe
  max_prompt_tokens: 784

decoding:
  max_new_tokens: 2048
  temperature: 0.6
  block_size: 32
  steps_per_block: 32
  strategy: low_confidence_dynamic
  threshold: 0.95

trainer:
  # Replaying every step of a block would take up to 32 copies of the response.
  shrink: 8
  # In bfloat16, sampler and trainer break near ties between experts differently.
  max_logprob_gap: 1.0
  memory:
    zero_stage: 3

rollout:
  tasks: 16
  group_size: 8
  shards: 8

eval:
  samples: 1
  variants:
    dynamic: {strategy: low_confidence_dynamic, temperature: 0.0}

launcher:
  default_train_gpus: 8
