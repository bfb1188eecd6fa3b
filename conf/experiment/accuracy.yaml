# @package _global_
# Scores the chosen model on the five sets of TraDo's accuracy table, and trains nothing. See docs/recipes.md.
defaults:
  - /dataset@eval.datasets.aime2024: aime2024
  - /dataset@eval.datasets.gsm8k: gsm8k
  - /dataset@eval.datasets.livecodebench: livecodebench
  - /dataset@eval.datasets.livebench: livebench
  - override /dataset: math
  - override /dataset@eval.dataset: math500

epochs: 0

model:
  # Contest problems are longer than the prompts that training allows.
  max_prompt_tokens: 2048

rollout: {shards: 30}
