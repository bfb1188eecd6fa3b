"""Models that are asked for text: vLLM, endpoints and judges."""
