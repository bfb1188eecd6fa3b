# @package _global_
# Dream's base model.
defaults:
  - dream
  - _self_

model:
  name: dream-base
  path: Dream-org/Dream-v0-Base-7B
