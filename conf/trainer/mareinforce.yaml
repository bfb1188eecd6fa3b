# Multi-agent REINFORCE: no baseline, so a group of equal returns teaches too.
defaults:
  - magrpo
  - _self_

name: mareinforce
baseline: none
advantage_scale: none
