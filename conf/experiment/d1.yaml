# @package _global_
# The set-up that d1 began and its successors share: LLaDA-8B with adapters, on Countdown. It takes any
# trainer=, so that methods can be compared on equal terms. See docs/recipes.md.
defaults:
  - override /model: llada
  - override /dataset: countdown

epochs: 625

reward:
  partial_credit: true

decoding:
  max_new_tokens: 256
  block_size: 32
  steps_per_block: 16
  strategy: low_confidence_static
  temperature: 0.9
  use_cache: false
  horizon: null

trainer:
  lr: 3.0e-6
  adam_beta2: 0.99
  weight_decay: 0.1
  max_grad_norm: 0.2
  lora: {rank: 128, alpha: 64}

rollout: {tasks: 16, group_size: 6}

eval:
  every: 25
  samples: 1
  variants:
    static: {temperature: 0.0}
    dynamic: null
