# Dr. GRPO, for any model: nothing is divided by a group's spread or a response's length.
defaults:
  - grpo
  - _self_

name: dr_grpo
advantage_scale: none
average_over: max_tokens
