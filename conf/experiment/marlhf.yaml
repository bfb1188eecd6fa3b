# @package _global_
# A joint reward model is fitted once, and two coders follow its scores. See docs/recipes.md.
defaults:
  - magrpo_humaneval
  - override /trainer: marlhf

# Twenty passes over the 130 training problems.
epochs: 260

decoding: {top_k: 50}
rollout: {turns: 1, stop_above: null}

trainer:
  lr: 5.0e-6
  # Two groups a step.
  steps_per_epoch: 5
  preferences: {tasks: 130}
