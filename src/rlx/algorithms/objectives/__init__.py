"""Published objectives, each written as a user's own would be. docs/objectives.md has the formulas."""
