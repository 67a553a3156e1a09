"""Structured output: xgrammar masks, made in the worker while the GPU runs."""
