# A judge scores each chunk of a response. The outcome is graded as by `auto`. See docs/rewards.md.
name: auto
zero_truncated: true
process:
  enabled: true
