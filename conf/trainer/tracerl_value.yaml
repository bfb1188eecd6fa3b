# TraceRL with a value model, for diffusion models.
defaults:
  - tracerl
  - _self_

name: tracerl_value
value:
  enabled: true
