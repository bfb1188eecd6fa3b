# The training problems of MATH (Hendrycks et al. 2021), as dLLM-RL publishes them.
name: math
path: Gen-Verse/MATH_train
kind: math
# As published, two of its 8,523 rows have no answer.
max_bad_share: 0.05
