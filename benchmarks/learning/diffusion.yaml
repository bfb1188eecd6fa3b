# Every diffusion family and objective on the quick start's task and model size.
seeds: [0, 1, 2]
metrics:
  Held-out accuracy: eval/greedy/accuracy
overrides:
  - experiment=quickstart
  - epochs=20
  - eval.every=5
arms:
  SDAR, TraceRL: []
  Dream, TraceRL: [model=dream, decoding.block_size=8, decoding.steps_per_block=8, trainer.shrink=1]
  LLaDA, TraceRL: [model=llada, decoding.block_size=8, decoding.steps_per_block=8, trainer.shrink=1]
  SDAR, random masking: [trainer=random_masking]
  SDAR, coupled: [trainer=coupled]
  SDAR, TraceRL with a value model: [trainer=tracerl_value]
