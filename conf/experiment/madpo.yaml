# @package _global_
# Two coders learn from pairs of their own joint answers, which are sampled once. See docs/recipes.md.
defaults:
  - magrpo_humaneval
  - override /trainer: madpo

epochs: 2

# An epoch is a pass over all training problems.
rollout: {tasks: 130, shards: 8, turns: 1, stop_above: null}

# Four pairs a step: a task has up to 16.
trainer: {steps_per_epoch: 520}

eval: {every: 1}
