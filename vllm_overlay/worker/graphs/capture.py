"""Captures graphs that can replay between vLLM's own."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.graphs.forward import manager_of


class GraphKeeper:
    """Holds each graph, even one that failed, for as long as vLLM holds its own.

    Destroying a graph frees the cuBLAS workspace of the stream that captured it, whose
    address the other graphs of that stream hold.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Nothing that `work` makes may outlive a replay: all share vLLM's pool."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        pool: Any
        with (
            capture_pool(
                manager_of(self._runner).pool, self._runner.vllm_config
            ) as pool,
            torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()),
        ):
            work()
        return graph

    def release(self) -> None:
        self._graphs.clear()
