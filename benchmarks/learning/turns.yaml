# One agent guesses a hidden coin twice. Only `passed` feedback tells it whether its first guess was right.
# In coins.csv, half of each split's answers are H, at random. The solutions, for the warm start, have nothing to
# do with them: each is H with probability 3/4.
seeds: [0, 1, 2]
metrics:
  Second turn: eval/greedy/turn_2/accuracy
  First turn: eval/greedy/turn_1/accuracy
overrides:
  - experiment=quickstart
  - trainer=grpo
  - model.architecture=llama
  - model.tiny={hidden_size:64,layers:2,mlp_size:256}
  # A second turn's prompt ends in an empty line. With this the first does too, so the warm start serves both.
  - "model.prompt.instructions.text='{question}\n\n'"
  # One token for each sentence of feedback. Byte by byte, so small a model is slow to notice the "not".
  - >-
    model.special_tokens=['Your answer was correct.','Your answer was not correct.',
    'Check your answer, and write it again in full, corrected if need be.']
  - dataset=custom
  - dataset={path:benchmarks/learning/coins.csv,kind:text}
  - warm_start={steps:40,target_accuracy:null,lr:2e-3}
  - decoding={max_new_tokens:1,temperature:1.0}
  - rollout={turns:2,tasks:24}
  - trainer={lr:5e-4,steps_per_epoch:8}
  - epochs=18
  - eval.every=3
arms:
  passed feedback: [feedback.mode=passed]
  plain (control): [feedback.mode=plain]
controls: [plain (control)]
