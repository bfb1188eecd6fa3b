"""What happens in an episode, and what it earns. Nothing here knows a model or a token."""
