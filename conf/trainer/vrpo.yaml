# VRPO, for diffusion models: DPO on ELBOs whose masks the reference shares. See docs/objectives.md.
defaults:
  - dpo
  - _self_

name: vrpo
masking: vrpo
tempered: false
preferences: {beta: 0.2}
