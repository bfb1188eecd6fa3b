# @package _global_
# SmolLM2, turned into a block-diffusion model. It needs trainer=sft before it writes well.
defaults:
  - override /trainer: sft

model:
  name: smollm-block
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  architecture: llama
  from_autoregressive: true
  max_prompt_tokens: 784

decoding:
  max_new_tokens: 256
  temperature: 1.0
  block_size: 4
  steps_per_block: 4
  strategy: low_confidence_dynamic
  threshold: 0.9

rollout:
  tasks: 8
  group_size: 8
  shards: 2

eval:
  samples: 1
  variants:
    greedy: {temperature: 0.0}
