# GRPO, for any model. Every setting is in src/rlx/training/config.py.
name: grpo
advantage_scale: sample_std
drop_constant_groups: false
kl_coef: 0.0
average_over: sequences
