# LiveCodeBench (Jain et al. 2024): contest problems, as dLLM-RL publishes them.
name: livecodebench
path: Gen-Verse/LiveCodeBench
kind: code
# A row holds all of a problem's test cases.
max_row_mb: 512
# A few published rows may make no task.
max_bad_share: 0.05
