# @package _global_
# The larger TraDo.
defaults:
  - trado
  - _self_

model:
  name: trado-8b
  path: Gen-Verse/TraDo-8B-Instruct
