# Random masks and their complements, so that every token is scored, for diffusion models.
defaults:
  - tracerl
  - _self_

name: coupled
masking: coupled
