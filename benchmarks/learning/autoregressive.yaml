# SmolLM2-135M-Instruct under GRPO: synchronous, on stale samples, and through LoRA.
seeds: [0]
metrics:
  Held-out accuracy: eval/greedy/accuracy
overrides:
  - experiment=last_digit
arms:
  Staleness 0: []
  Staleness 2: [rollout.staleness=2]
  LoRA: [trainer.lora.rank=8, trainer.lr=5e-4]
