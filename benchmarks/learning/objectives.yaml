# Every published objective in miniature, for objectives.py. Each gets the same samples, steps and tuning.
tuning_seed: 0
rates: [5.0e-5, 1.0e-4, 2.0e-4]
seeds: [1, 2, 3]
overrides:
  - experiment=quickstart
  - model=llada
  - model.tiny={hidden_size:64,layers:2,mlp_size:128}
  - dataset=countdown
  - dataset.countdown={short:true,numbers:2,max_number:99,operators:'+-',max_target:99,eval_tasks:1000}
  # Two tokens a step, as in d1.
  - decoding={max_new_tokens:6,block_size:6,steps_per_block:3,temperature:0.7,use_cache:false}
  - warm_start={steps:3000,lr:2e-3,probe_size:256,probe_every:25,target_accuracy:0.55}
  - rollout={tasks:96,group_size:4,concurrency:512}
  - trainer={passes:1,steps_per_epoch:2,shrink:1,post_num:null}
  - epochs=12
  - eval.every=4
  - checkpoint.every=12
# Distillation learns from this arm's model, as it ended on the tuning seed.
teacher: TraceRL
# Arms on another model than LLaDA.
models:
  EBPO (SDAR): [model=sdar, decoding.block_size=3, decoding.steps_per_block=3]
arms:
  TraceRL: [trainer=tracerl]
  diffu-GRPO: [trainer=diffu_grpo]
  wd1: [trainer=wd1]
  SPG: [trainer=spg]
  ESPO: [trainer=espo]
  GDPO: [trainer=gdpo]
  AGRPO: [trainer=agrpo, +trainer.masking_options.draws=2, decoding.target=random, +eval.variants.greedy.target=confidence]
  JustGRPO:
    - trainer=justgrpo
    - decoding={block_size:1,steps_per_block:1}
    - +eval.variants.greedy.block_size=6
    - +eval.variants.greedy.steps_per_block=3
  CISPO: [trainer=cispo]
  VRPO:
    - trainer=vrpo
    - +trainer.masking_options.views=4
    - trainer.preferences={every:1,candidates:4,pairs_per_task:1}
  Distillation: [trainer=distill]
  EBPO (SDAR): [trainer=ebpo, +trainer.masking_options.views=2]
