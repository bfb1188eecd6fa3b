# MARLHF with fresh pairs, and a fresh reward model, every second epoch.
defaults:
  - marlhf
  - _self_

name: marlhf_iter
preferences:
  every: 2
  candidates: 20
  comparator: current
  selection: comparator_reward
  pairs_per_task: 4
  reward_model:
    passes: 2
