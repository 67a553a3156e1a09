"""vLLM's graphs of the forward pass, and which of the ragged ones are kept."""

import dataclasses

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.worker.gpu.cudagraph_utils import (
    BatchExecutionDescriptor,
    ModelCudaGraphManager,
)
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.graph_sizes import bytes_per_token, without_sizes
from vllm_overlay.log import logger
from vllm_overlay.worker.adapters import find_adapters

Shape = BatchExecutionDescriptor

_FEWER_ROWS = 32, 256, 2048


def is_ragged(shape: Shape) -> bool:
    """A FULL graph that takes any number of tokens from each request."""
    return (
        shape.cg_mode == CUDAGraphMode.FULL
        and shape.uniform_token_count is None
        and shape.max_query_len is None
    )


def rows_of(shape: Shape) -> int:
    assert shape.num_reqs is not None
    return shape.num_reqs


def manager_of(runner: GPUModelRunner) -> ModelCudaGraphManager:
    assert runner.cudagraph_manager is not None
    return runner.cudagraph_manager


def dummy_batch(runner: GPUModelRunner, shape: Shape) -> InputBatch:
    """What a graph of this shape is captured on. It fills the input buffers."""
    batch = InputBatch.make_dummy(
        rows_of(shape),
        shape.num_tokens,
        runner.input_buffers,
        max_query_len=shape.uniform_token_count or shape.num_tokens,
    )
    batch.seq_lens_cpu_upper_bound.fill_(runner.max_model_len)
    return batch


def ragged_shapes(runner: GPUModelRunner) -> list[Shape]:
    manager = manager_of(runner)
    in_use = manager.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
    return list(filter(is_ragged, manager.graphs)) if in_use else []


def max_ragged_tokens(runner: GPUModelRunner) -> int:
    return max((shape.num_tokens for shape in ragged_shapes(runner)), default=0)


def stop_using_ragged_graphs(runner: GPUModelRunner) -> None:
    drafters = getattr(runner.speculator, "prefill_cudagraph_manager", None)
    for manager in filter(None, [runner.cudagraph_manager, drafters]):
        manager.stop_using_ragged_graphs()


def size_drafters_graphs(runner: GPUModelRunner) -> None:
    """vLLM's own serve only the steps on its path, so they keep stock's sizes."""
    if runner.speculator is not None:
        config = runner.compilation_config
        with without_sizes(
            config,
            config.extra_ragged_cudagraph_token_sizes,
            config.extra_decode_cudagraph_request_sizes,
        ):
            runner.speculator.init_cudagraph_manager(manager_of(runner).cudagraph_mode)


class _ManagerWithFewerRows(ModelCudaGraphManager):
    """Has each ragged graph again for fewer rows, and prefers the fewest that fit."""

    def _init_candidates(self) -> None:
        super()._init_candidates()
        for shapes in self._candidates.values():
            shapes[:0] = self._with_fewer_rows(shapes)
        shapes = self._capture_descs[CUDAGraphMode.FULL]
        shapes += self._with_fewer_rows(shapes)
        shapes.sort(key=lambda shape: -shape.num_tokens)

    def _with_fewer_rows(self, shapes: list[Shape]) -> list[Shape]:
        max_len = self.vllm_config.model_config.max_model_len
        return [
            dataclasses.replace(shape, num_reqs=num_rows)
            for shape in filter(is_ragged, shapes)
            for num_rows in _FEWER_ROWS
            if num_rows < rows_of(shape) and shape.num_tokens <= num_rows * max_len
        ]


def fit_ragged_graphs_to_backends(runner: GPUModelRunner) -> None:
    if manager_of(runner).cudagraph_mode != CUDAGraphMode.FULL_AND_RAGGED:
        return
    adapters = find_adapters(runner)
    for adapter in adapters.attention:
        adapter.before_ragged_graphs()
    if any(adapter.pays_for_spare_rows() for adapter in adapters.attention):
        _replace_manager(runner, _ManagerWithFewerRows)


def drop_graphs_that_do_not_fit(runner: GPUModelRunner) -> None:
    """Beforehand, since a rank that failed in a capture would hang the others."""
    torch.accelerator.empty_cache()
    free = torch.tensor(torch.accelerator.get_memory_info()[0], device="cpu")
    torch.distributed.all_reduce(
        free, torch.distributed.ReduceOp.MIN, get_tp_group().cpu_group
    )
    limit = int(free) // bytes_per_token(runner.vllm_config)
    sizes = runner.compilation_config.prefill_cudagraph_capture_token_sizes or []
    if not (too_large := [size for size in sizes if size > limit]):
        return
    logger.warning(
        "vllm-overlay: graphs for over %d tokens do not fit in the %d MiB that "
        "are free, so such steps run without one. A smaller KV cache makes room.",
        limit,
        int(free) >> 20,
    )
    with without_sizes(runner.compilation_config, too_large):
        _replace_manager(runner, type(manager_of(runner)))
        size_drafters_graphs(runner)


def _replace_manager(runner: GPUModelRunner, cls: type[ModelCudaGraphManager]) -> None:
    old = manager_of(runner)
    runner.cudagraph_manager = cls(
        runner.vllm_config,
        runner.device,
        old.cudagraph_mode,
        old.decode_max_reqs,
        old.lora_capture_cases,
    )
