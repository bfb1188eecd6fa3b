# @package _global_
# MMaDA's base model.
defaults:
  - mmada
  - _self_

model:
  name: mmada-base
  path: Gen-Verse/MMaDA-8B-Base
