"""Checks the overlay against stock vLLM, on an operator's own model and GPU."""
