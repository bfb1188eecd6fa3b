# GSPO, for any model: one ratio for a whole response. With one step an epoch it would be GRPO.
defaults:
  - grpo
  - _self_

name: gspo
steps_per_epoch: 4
ratio: sequence
clip: 3.0e-4
clip_high: 4.0e-4
