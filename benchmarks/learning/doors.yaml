# A game of three turns: see doors.py. doors.csv, for the warm start, pairs every sign with every door, so it
# teaches only the form of a reply. It does so in all three rooms: shown only the first, a block-diffusion model
# ends its reply at once in the third, so surely that it may never try a door there.
# A task gives the game nothing but its seed, so evaluation borrows toy's.
seeds: [0, 1, 2]
metrics:
  Games won: eval/greedy/accuracy
  Mean return: eval/greedy/reward
overrides:
  - experiment=quickstart
  - model.tiny={hidden_size:64,layers:1,mlp_size:128}
  - dataset=custom
  - dataset={path:benchmarks/learning/doors.csv,kind:text}
  - dataset@eval.dataset=toy
  - eval.dataset.toy={train_tasks:1,eval_tasks:128}
  - environment=python
  - environment.factory=benchmarks/learning/doors.py:Doors
  - environment.max_turns=3
  - warm_start={steps:40,batch_size:16,target_accuracy:null,lr:3e-3}
  # Both families end a reply with the token that doors.csv spells out.
  - decoding={max_new_tokens:2,temperature:1.0,stop_ids:[256]}
  - rollout={tasks:32,group_size:4,concurrency:32}
  - trainer={lr:2e-3,steps_per_epoch:4,reference_kl_coef:0.05}
  - epochs=16
  - eval.every=4
  - checkpoint.every=16
arms:
  Block diffusion: []
  Block diffusion, random signs: [+environment.options.signs=false]
  Autoregressive: [trainer=grpo, model.architecture=llama]
  Autoregressive, random signs: [trainer=grpo, model.architecture=llama, +environment.options.signs=false]
controls: ["Block diffusion, random signs", "Autoregressive, random signs"]
