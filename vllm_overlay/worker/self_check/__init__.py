"""Proves the graphs against vLLM's own path, at each start, on the user's own model."""
