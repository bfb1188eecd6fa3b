# TraceRL, for diffusion models. Every setting is in src/rlx/training/config.py.
name: tracerl
steps_per_epoch: 16
