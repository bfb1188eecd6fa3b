# @package _global_
# LLaDA's base model.
defaults:
  - llada
  - _self_

model:
  name: llada-base
  path: GSAI-ML/LLaDA-8B-Base
