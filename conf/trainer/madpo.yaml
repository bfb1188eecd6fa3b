# Multi-agent DPO: the agents' margins add up, and there is no reference model.
defaults:
  - dpo
  - _self_

name: madpo
team: true
max_grad_norm: 0.0
preferences:
  reference: false
