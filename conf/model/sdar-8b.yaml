# @package _global_
# The largest dense SDAR.
defaults:
  - sdar
  - _self_

model:
  name: sdar-8b
  path: JetLM/SDAR-8B-Chat
