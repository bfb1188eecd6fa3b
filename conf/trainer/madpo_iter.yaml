# MADPO on fresh pairs in every epoch, each of a candidate and a rival.
defaults:
  - madpo
  - _self_

name: madpo_iter
# Two pairs a step, when each of 8 tasks gives its 4.
steps_per_epoch: 16
preferences:
  every: 1
  candidates: 20
  comparator: current
  selection: comparator_reward
  pairs_per_task: 4
