# The coding problems of LiveBench (White et al. 2024), as dLLM-RL publishes them.
name: livebench
path: Gen-Verse/LiveBench
kind: code
# A row holds all of a problem's test cases.
max_row_mb: 512
# A few published rows may make no task.
max_bad_share: 0.05
