"""Model families, checkpoints, tokenizers and prompts."""
