# A block-diffusion agent and an autoregressive one each write a half of four sorted digits.
seeds: [0, 1, 2]
metrics:
  Both halves right, held out: eval/greedy/accuracy
overrides:
  - experiment=quickstart
  - dataset.toy={digits:4,train_tasks:9000}
  - model.tiny={hidden_size:64,layers:2,mlp_size:256}
  - +team.agents.low={solution:low}
  - +team.agents.high={solution:high,model:{architecture:llama}}
  - reward=python
  - reward.function=benchmarks/learning/rewards.py:both_halves
  - warm_start={steps:40,target_accuracy:null,lr:2e-3}
  - decoding={max_new_tokens:3,temperature:0.3}
  - rollout.group_size=8
  - trainer={lr:1e-4,steps_per_epoch:4}
  - trainer.preferences={tasks:1024,candidates:8,pairs_per_task:4}
  - epochs=12
  - eval.every=3
arms:
  MAGRPO: [trainer=magrpo]
  MADPO:
    - trainer=madpo
    - trainer={lr:5e-5,preferences:{beta:1.0}}
  MARLHF:
    - trainer=marlhf
    - trainer.preferences.reward_model={lr:2e-3,batch_size:16,passes:2}
    # Without this, the agents soon find the reward model's mistakes.
    - trainer.reference_kl_coef=0.3
