# @package _global_
# MAGRPO on OpenMLRL's MBPP, which is the sanitised set in HumanEval's form. See docs/recipes.md.
defaults:
  - magrpo_humaneval

# Six passes over the 50 training problems.
epochs: 30

dataset:
  name: mbpp
  path: OpenMLRL/MBPP
  train_split: test[15:65]
  eval_split: test[:15]

eval: {every: 5}
