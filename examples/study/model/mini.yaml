# @package _global_
# Starts from one of rlx's models, and changes what differs. A real one would set model.path.
defaults:
  - smollm

model:
  name: mini
  path: null
  prompt: {format: raw}

decoding:
  max_new_tokens: 8
