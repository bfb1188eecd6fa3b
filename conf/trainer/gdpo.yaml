# GDPO, for diffusion models: a clipped ratio of ELBOs, by Gaussian quadrature. See docs/objectives.md.
name: gdpo
masking: gdpo
loss: gdpo
tempered: false
passes: 12
advantage_scale: none
drop_constant_groups: false
clip: 0.5
kl_coef: 0.0
average_over: sequences
