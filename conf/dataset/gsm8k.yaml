# GSM8K (Cobbe et al. 2021): grade-school word problems.
name: gsm8k
path: openai/gsm8k
subset: main
kind: math
