# Every diffusion family and objective, on a smaller form of the quick start.
seeds: [0, 1, 2]
metrics:
  Held-out accuracy: eval/greedy/accuracy
overrides:
  - experiment=quickstart
  - model.tiny={hidden_size:64,layers:2,mlp_size:256}
  - dataset.toy.digits=5
  - decoding.max_new_tokens=6
  - warm_start.lr=2e-3
  - warm_start.probe_size=64
  - trainer.lr=2e-4
  - trainer.steps_per_epoch=3
  - epochs=12
  - eval.every=4
  - checkpoint.every=12
arms:
  SDAR, TraceRL: []
  Dream, TraceRL: [model=dream, decoding.block_size=6, decoding.steps_per_block=6]
  LLaDA, TraceRL: [model=llada, decoding.block_size=6, decoding.steps_per_block=6]
  SDAR, random masking: [trainer=random_masking]
  SDAR, coupled: [trainer=coupled]
  SDAR, TraceRL with a value model: [trainer=tracerl_value]
