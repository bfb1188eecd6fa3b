# @package _global_
# MMaDA, for text only: LLaDA with image codes after its vocabulary.
defaults:
  - llada
  - _self_

model:
  name: mmada
  path: Gen-Verse/MMaDA-8B-MixCoT
  architecture: mmada
