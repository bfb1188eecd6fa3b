# A block-diffusion agent and an autoregressive one, on tasks that neither can solve alone.
seeds: [0, 1, 2]
metrics:
  Held-out accuracy: eval/greedy/accuracy
overrides:
  - experiment=quickstart
  - model.tiny={hidden_size:64,layers:2,mlp_size:256}
  - +team.agents.low={solution:low}
  - +team.agents.high={solution:high,model:{architecture:llama}}
  - dataset.toy={digits:4,train_tasks:9000}
  - reward=python
  - reward.function=benchmarks/learning/rewards.py:both_halves
  - warm_start={steps:40,target_accuracy:null,lr:2e-3}
  - decoding.max_new_tokens=3
  - rollout.group_size=8
  - trainer={lr:1e-4,steps_per_epoch:4}
arms:
  Halves, MAGRPO: [trainer=magrpo, epochs=9, eval.every=3]
  Halves, MADPO:
    - trainer=madpo
    - trainer={lr:5e-5,steps_per_epoch:12}
    - trainer.preferences={tasks:512,candidates:8,pairs_per_task:2,beta:1.0}
    - epochs=4
    - eval.every=1
  Apart, MARLHF refitted:
    - trainer=marlhf
    # Six digits and = leave one place in the diffusion agent's block.
    - dataset.toy.digits=6
    - reward.function=benchmarks/learning/rewards.py:far_apart
    - decoding={max_new_tokens:1,temperature:1.0}
    - rollout.tasks=16
    - trainer.lr=3e-4
    # Without this, the first agent drifts to where the reward model has seen nothing.
    - trainer.reference_kl_coef=0.5
    - trainer.preferences={tasks:128,candidates:16,pairs_per_task:8,every:4,replay:all_history}
    - trainer.preferences.reward_model={lr:2e-3,batch_size:16,passes:2}
    - epochs=12
    - eval.every=3
  Apart, MARLHF fitted once:
    - trainer=marlhf
    - dataset.toy.digits=6
    - reward.function=benchmarks/learning/rewards.py:far_apart
    - decoding={max_new_tokens:1,temperature:1.0}
    - rollout.tasks=16
    - trainer.lr=3e-4
    - trainer.reference_kl_coef=0.5
    - trainer.preferences={tasks:256,candidates:16,pairs_per_task:8}
    - trainer.preferences.reward_model={lr:2e-3,batch_size:16,passes:2}
    - epochs=12
    - eval.every=3
# It shows what refitting is for.
controls: ["Apart, MARLHF fitted once"]
