# @package _global_
# SmolLM2-135M learns to name a number's last digit, in about two minutes on a CPU.
# Try it with rollout.staleness=2, or with trainer.lora.rank=8 trainer.lr=5e-4.
defaults:
  - override /model: smollm
  - override /dataset: toy
  - override /launcher: local

epochs: 20

model:
  prompt: {format: raw}

dataset:
  toy: {task: last_digit, digits: 3, train_tasks: 900, eval_tasks: 100}

# A space and the digit.
decoding: {max_new_tokens: 2}
rollout: {tasks: 4, group_size: 8, shards: 1}
trainer: {lr: 2.0e-5}
eval: {every: 4}
checkpoint: {every: 20}
