# wd1, for diffusion models: weighted likelihood in diffu-GRPO's view. See docs/objectives.md.
name: wd1
advantage: wd1
masking: diffu_grpo
loss: wd1
tempered: false
passes: 12
drop_constant_groups: false
kl_coef: 0.0
average_over: groups
