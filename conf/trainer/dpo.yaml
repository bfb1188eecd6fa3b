# DPO, for one model of any family, against its frozen starting weights.
name: dpo
method: dpo
lr: 5.0e-6
# Two pairs a step, when each of 8 tasks gives its 16.
steps_per_epoch: 64
