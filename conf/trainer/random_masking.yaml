# TraceRL's loss on randomly masked responses, for diffusion models.
defaults:
  - tracerl
  - _self_

name: random_masking
masking: random
