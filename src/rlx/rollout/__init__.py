"""From prompts to graded trajectories. The stages and `RolloutController` both go through here."""
