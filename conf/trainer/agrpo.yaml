# AGRPO, for diffusion models: GRPO on a sample of the decoding steps. See docs/objectives.md.
name: agrpo
masking: agrpo
advantage_scale: none
drop_constant_groups: false
kl_coef: 0.0
reference_kl_in: weighted_loss
average_over: nodes
