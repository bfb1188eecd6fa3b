# SPG, for diffusion models: a lower and an upper bound on the likelihood. See docs/objectives.md.
name: spg
advantage: spg
masking: spg
loss: spg
tempered: false
passes: 4
drop_constant_groups: false
kl_coef: 0.0
average_over: sequences
