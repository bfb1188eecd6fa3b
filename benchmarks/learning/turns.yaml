# One agent guesses a hidden coin twice. Only `passed` feedback tells it whether its first guess was right.
seeds: [0, 1, 2]
metrics:
  Second turn: eval/greedy/turn_2/accuracy
  First turn: eval/greedy/turn_1/accuracy
overrides:
  - experiment=quickstart
  - trainer=grpo
  - dataset.toy={digits:4,train_tasks:9000,eval_tasks:200}
  - dataset.columns.solution=low
  - model.tiny={hidden_size:64,layers:2,mlp_size:256}
  - reward=python
  - reward.function=benchmarks/learning/rewards.py:hidden_coin
  - warm_start={steps:40,target_accuracy:null,lr:2e-3}
  - decoding={max_new_tokens:1,temperature:1.0}
  - model.architecture=llama
  # A second turn's prompt ends in an empty line. With this the first does too, so the warm start serves both.
  - "model.prompt.instructions.text='{question}\n\n'"
  - rollout={turns:2,tasks:16}
  - trainer={lr:5e-4,steps_per_epoch:8}
  - epochs=32
  - eval.every=8
arms:
  passed feedback: [feedback.mode=passed]
  plain (control): [feedback.mode=plain]
controls: [plain (control)]
