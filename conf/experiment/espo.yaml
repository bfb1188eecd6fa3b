# @package _global_
# ESPO on Countdown. See docs/recipes.md.
defaults:
  - d1
  - override /trainer: espo

decoding: {temperature: 1.0}
trainer: {clip: 0.0, reference_kl_coef: 3.0e-3, weight_decay: 0.01}
