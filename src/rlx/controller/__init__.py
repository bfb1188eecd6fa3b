"""Samplers and graders as a stream, for a training loop of the user's own."""
