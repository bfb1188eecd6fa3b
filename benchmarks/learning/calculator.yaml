# SmolLM2-135M multiplies four-digit numbers, with and without a calculator. Run calculator.py first.
seeds: [0, 1, 2]
metrics:
  Held out: eval/sampled/accuracy
  Training: train/accuracy
overrides:
  - model=smollm
  - model.path=runs/learning/calculator/warm-start/final
  - launcher=local
  - dataset=custom
  - dataset={path:runs/learning/calculator/tasks.jsonl,kind:text}
  - decoding.max_new_tokens=48
  - rollout={tasks:2,group_size:8,shards:1}
  - trainer={lr:6e-4,steps_per_epoch:2,drop_constant_groups:true,lora:{rank:8}}
  - epochs=6
  - eval={every:2,tasks:16,samples:4}
  # At temperature 1, as in training. Decoded greedily, the warm start always calls, which leaves nothing to learn.
  - eval.variants.greedy=null
  - +eval.variants.sampled={temperature:1.0}
  - checkpoint.every=6
arms:
  With a calculator:
    - environment=tools
    - environment={tools:['examples/environments/calculator.py:calculate'],max_turns:2}
  Without (control): []
controls: [Without (control)]
