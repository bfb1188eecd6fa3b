# Multi-agent GRPO, for a team of any models.
name: magrpo
team: true
lr: 5.0e-6
max_grad_norm: 0.0
drop_constant_groups: false
clip: null
average_over: nodes
kl_coef: 0.0
reference_kl_in: returns
