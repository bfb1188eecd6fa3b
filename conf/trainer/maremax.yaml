# Multi-agent ReMax: the baseline is the group's best return.
defaults:
  - magrpo
  - _self_

name: maremax
baseline: max
advantage_scale: none
