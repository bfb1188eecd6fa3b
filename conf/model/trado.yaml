# @package _global_
# TraDo: SDAR after TraceRL. The larger ones are model=trado-8b and model=trado-8b-thinking.
defaults:
  - override /trainer: tracerl

model:
  name: trado
  path: Gen-Verse/TraDo-4B-Instruct
  architecture: sdar
  max_prompt_tokens: 784
  prompt:
    format: chatml

decoding:
  max_new_tokens: 2000
  temperature: 1.0
  block_size: 4
  steps_per_block: 4
  strategy: low_confidence_dynamic
  threshold: 0.9

rollout:
  tasks: 128
  group_size: 32
  shards: 8

eval:
  samples: 3
  variants:
    dynamic: {strategy: low_confidence_dynamic, top_k: 0}
    static: {strategy: low_confidence_static, top_k: 1}

launcher:
  default_train_gpus: 8
