# HumanEval (Chen et al. 2021): Python functions to complete from a docstring.
name: humaneval
path: openai/openai_humaneval
kind: function
