# On-policy distillation, for any model, from the teacher at trainer.teacher.path. See docs/objectives.md.
defaults:
  - grpo
  - _self_

name: distill
loss: distill
average_over: tokens
