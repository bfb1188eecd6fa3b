# Multi-agent RLOO: the baseline is the mean of the group's other returns.
defaults:
  - magrpo
  - _self_

name: marloo
baseline: leave_one_out
advantage_scale: none
