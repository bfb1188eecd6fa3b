"""Speed, as ratios to plain baselines."""
