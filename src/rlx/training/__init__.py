"""How a model learns: micro-batches, ranks, the optimiser, and one resumable loop of its steps."""
