# The training problems of MATH (Hendrycks et al. 2021), as dLLM-RL publishes them.
name: math
path: Gen-Verse/MATH_train
kind: math
