"""Which FULL graphs of the forward pass vLLM captures."""
