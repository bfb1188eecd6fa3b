# JustGRPO, for diffusion models that are made to decode from left to right. See docs/objectives.md.
name: justgrpo
masking: justgrpo
advantage_scale: sample_std
kl_coef: 0.0
average_over: max_tokens
