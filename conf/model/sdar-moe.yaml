# @package _global_
# SDAR as a mixture of experts: 30.5B parameters, of which a token uses 3.4B.
defaults:
  - sdar
  - _self_

model:
  name: sdar-moe
  path: JetLM/SDAR-30B-A3B-Chat
  architecture: sdar_moe

trainer:
  # In bfloat16, sampler and trainer break near ties between experts differently.
  max_logprob_gap: 1.0
  memory:
    zero_stage: 3
    # On one node of eight 80 GB GPUs the optimiser's state has no room. Two nodes can do without this.
    offload: true
