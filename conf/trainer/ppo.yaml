# PPO, for any model: the value model is the only baseline.
defaults:
  - grpo
  - _self_

name: ppo
steps_per_epoch: 4
baseline: none
advantage_scale: none
average_over: tokens
value:
  enabled: true
