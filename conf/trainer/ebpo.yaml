# EBPO, for block-diffusion models: a clipped ratio of ELBOs over blocks. See docs/objectives.md.
defaults:
  - grpo
  - _self_

name: ebpo
masking: ebpo
loss: ebpo
tempered: false
