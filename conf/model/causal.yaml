# @package _global_
# Any causal model that transformers knows, chat or base: model=causal model.path=HUB_ID_OR_FOLDER.
defaults:
  - override /trainer: grpo

model:
  name: causal
  # Refused until it is set.
  path: ""
  # Only for generated weights. A checkpoint's own config says what it is.
  architecture: llama
  max_prompt_tokens: 512
  prompt:
    format: auto

decoding:
  max_new_tokens: 512
  temperature: 1.0

rollout:
  tasks: 32
  group_size: 8
  shards: 2

eval:
  samples: 1
  variants:
    greedy: {temperature: 0.0}
