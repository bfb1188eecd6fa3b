# @package _global_
# SmolLM2, an autoregressive model small enough for a CPU.
defaults:
  - override /trainer: grpo

model:
  name: smollm
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  architecture: llama
  max_prompt_tokens: 784

decoding:
  max_new_tokens: 256
  temperature: 1.0

rollout:
  tasks: 8
  group_size: 8
  shards: 2

eval:
  samples: 1
  variants:
    greedy: {temperature: 0.0}
