# ESPO, for diffusion models: one clipped ratio of ELBOs for a whole response. See docs/objectives.md.
name: espo
masking: espo
loss: espo
tempered: false
passes: 8
baseline: leave_one_out
advantage_scale: none
drop_constant_groups: false
kl_coef: 0.0
reference_kl_coef: 1.0e-3
average_over: sequences
