# @package _global_
# Two coders, aux and main, with a second turn after feedback. See docs/recipes.md.
defaults:
  - override /model: qwen-coder
  - override /trainer: magrpo
  - override /dataset: humaneval
  - override /reward: code_levels

# Six passes over the 130 training problems.
epochs: 78

dataset:
  train_split: test[33:163]
  eval_split: test[:32]

# A perfect answer earns 0, so ending early is never punished.
reward: {shift: -4.0}

decoding: {max_new_tokens: 256, temperature: 0.6, top_p: 0.6}

rollout: {tasks: 10, group_size: 4, shards: 1, turns: 2, stop_above: -0.2}

feedback: {mode: level_feedback, sandbox_slice: 1}

trainer:
  lr: 2.0e-5
  # Two groups a step: a task has up to five.
  steps_per_epoch: 25

eval:
  every: 13
  variants:
    greedy: null
    sampled: {}
