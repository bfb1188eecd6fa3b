# DAPO's loss, for any model: every token weighs the same, and probabilities may rise further.
defaults:
  - grpo
  - _self_

name: dapo
steps_per_epoch: 4
drop_constant_groups: true
clip_high: 0.28
average_over: tokens
