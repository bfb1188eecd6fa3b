# Every diffusion family and objective, on a smaller form of the quick start.
seeds: [0, 1, 2]
metrics:
  Held-out accuracy: eval/greedy/accuracy
overrides:
  - experiment=quickstart
  - model.tiny={hidden_size:64,layers:2,mlp_size:128}
  - dataset.toy.digits=5
  - dataset.toy.train_tasks=5000
  - decoding.max_new_tokens=6
  - warm_start.lr=2e-3
  - warm_start.probe_size=64
  - trainer.lr=2e-4
  - trainer.steps_per_epoch=3
  - epochs=15
  - eval.every=5
  - checkpoint.every=15
arms:
  SDAR, TraceRL: []
  # Dream's own top-p leaves few groups with unequal rewards: see docs/learning.md.
  Dream, TraceRL:
    - model=dream
    - decoding={block_size:6,steps_per_block:6,temperature:0.6,top_p:1.0}
    - trainer.shrink=1
    - trainer.steps_per_epoch=2
  LLaDA, TraceRL: [model=llada, decoding.block_size=6, decoding.steps_per_block=6]
  SDAR, random masking: [trainer=random_masking]
  SDAR, coupled masking: [trainer=coupled]
  SDAR, TraceRL with a value model: [trainer=tracerl_value, trainer.value.lr=1e-3]
