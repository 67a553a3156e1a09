"""Micro-batches: whether to slice a batch, and where."""

from vllm_overlay.ubatch.planner import Batch, Split, plan

__all__ = ["Batch", "Split", "plan"]
