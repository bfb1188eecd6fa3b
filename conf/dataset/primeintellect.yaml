# Prime Intellect's verifiable coding problems, as dLLM-RL publishes them.
name: primeintellect
path: Gen-Verse/PrimeIntellect
kind: code
# A row holds all of a problem's test cases.
max_row_mb: 512
# A few published rows may make no task.
max_bad_share: 0.05
