# `rlx score` needs only these two groups, which compose in half the time of a whole run's.
defaults:
  - score_schema
  - reward: auto
  - dataset: mbpp
  - _self_
