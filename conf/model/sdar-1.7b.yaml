# @package _global_
# The smallest SDAR.
defaults:
  - sdar
  - _self_

model:
  name: sdar-1.7b
  path: JetLM/SDAR-1.7B-Chat
