# @package _global_
# One coder with a second turn after feedback: the baseline for MAGRPO. See docs/recipes.md.
defaults:
  - magrpo_humaneval

# MAGRPO's loss, for one agent.
trainer: {name: grpo, team: false, discount: 0.9}

reward: {shift: -2.1}
decoding: {temperature: 0.7, top_p: 0.9}
rollout: {stop_above: -0.1}
