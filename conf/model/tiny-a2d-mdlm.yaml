# @package _global_
# Qwen3-0.6B as a full-attention diffusion model (MDLM), which trains on one GPU.
defaults:
  - tiny-a2d
  - _self_

model:
  name: tiny-a2d-mdlm
  path: dllm-hub/Qwen3-0.6B-diffusion-mdlm-v0.1
  architecture: a2d-qwen3

trainer:
  shrink: 8
  post_num: 4

eval:
  variants:
    # Its authors decode one block of 256.
    static: {block_size: 256, steps_per_block: 256}
