# Supervised training on the tasks' solutions, for any model.
name: sft
method: sft
lr: 1.0e-5
