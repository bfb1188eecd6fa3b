# MBPP (Austin et al. 2021): short Python functions, checked by three asserts each.
name: mbpp
path: google-research-datasets/mbpp
subset: full
eval_split: test
kind: function
# The published splits of mbpp.jsonl.
id_splits:
  prompt: [1, 10]
  test: [11, 510]
  validation: [511, 600]
  train: [601, 974]
