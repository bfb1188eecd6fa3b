# The 2024 American Invitational Mathematics Examination, as dLLM-RL publishes it.
name: aime2024
path: Gen-Verse/AIME2024
kind: math
