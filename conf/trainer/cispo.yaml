# CISPO, for any model: the ratio caps a token's weight, and never takes its gradient. See docs/objectives.md.
defaults:
  - grpo
  - _self_

name: cispo
loss: cispo
steps_per_epoch: 4
average_over: tokens
