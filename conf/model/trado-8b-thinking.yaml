# @package _global_
# The TraDo that reasons at length before it answers.
defaults:
  - trado
  - _self_

model:
  name: trado-8b-thinking
  path: Gen-Verse/TraDo-8B-Thinking
  prompt:
    start_with_think: true
    instructions:
      math: "Solve this problem, and give the final answer in \\boxed{}.\n{question}"

decoding:
  max_new_tokens: 8000
  stop_at_end_of_turn: true

eval:
  variants:
    static: null
