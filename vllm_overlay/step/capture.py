"""Captures a graph that can replay between vLLM's own."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.cudagraph_pool import capture_pool

from vllm_overlay.graphs.runner import RaggedRunner


def capture(runner: RaggedRunner, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Nothing that `work` makes may outlive a replay: all graphs share vLLM's pool."""
    assert runner.cudagraph_manager is not None
    graph = torch.cuda.CUDAGraph()
    runner.own_graphs.append(graph)
    pool: Any
    with (
        capture_pool(runner.cudagraph_manager.pool, runner.vllm_config) as pool,
        torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()),
    ):
        work()
    return graph
