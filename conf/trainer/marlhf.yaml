# Multi-agent RLHF: a joint reward model is fitted to pairs, and MAGRPO follows its scores.
# For another baseline, give its trainer this method: trainer=marloo trainer.method=rlhf.
defaults:
  - magrpo
  - _self_

name: marlhf
method: rlhf
