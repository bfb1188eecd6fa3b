"""Learning from pairs of a better and a worse response."""
