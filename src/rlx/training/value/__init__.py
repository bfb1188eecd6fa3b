"""The value model: its settings, its recursions and its update."""
