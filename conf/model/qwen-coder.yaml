# @package _global_
# Qwen2.5-Coder, a base model that is prompted with plain text.
defaults:
  - qwen
  - _self_

model:
  name: qwen-coder
  path: Qwen/Qwen2.5-Coder-3B
  prompt: {format: raw}

launcher:
  default_train_gpus: 2
