# @package _global_
# AGRPO on GSM8K. See docs/recipes.md.
defaults:
  - d1
  - override /trainer: agrpo
  - override /dataset: gsm8k

epochs: 500

reward:
  partial_credit: false

decoding:
  max_new_tokens: 384
  block_size: 12
  steps_per_block: 4
  target: random
  temperature: 0.6
  top_p: 0.99
  top_k: 150

trainer:
  lr: 5.0e-6
  schedule: cosine
  decay_epochs: 500
  weight_decay: 0.01
  max_grad_norm: 1.0
  lora: {rank: 64, alpha: 64}

rollout: {group_size: 8}

eval:
  variants:
    static: {target: confidence}
