# diffu-GRPO (d1), for diffusion models: GRPO on one view that hides the whole response. See docs/objectives.md.
name: diffu_grpo
masking: diffu_grpo
tempered: false
passes: 12
advantage_scale: none
drop_constant_groups: false
clip: 0.5
kl_coef: 0.0
reference_kl_coef: 0.04
average_over: group_tokens
