"""vLLM's GPU model runner, with ragged graphs wherever they are known to be safe."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed.parallel_state import get_tp_group
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState

from vllm_overlay.graphs.frozen import forward_fingerprint
from vllm_overlay.graphs.sizes import bytes_per_token, without_sizes
from vllm_overlay.log import logger
from vllm_overlay.self_check.forward import check_ragged_graph
from vllm_overlay.self_check.verdict import passes
from vllm_overlay.step.eligibility import why_model_keeps_vllms_graphs
from vllm_overlay.ubatch.runner import SplittingRunner

Shape = BatchExecutionDescriptor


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


class RaggedRunner(SplittingRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Even one that failed must live as long as vLLM's. Destroying a graph frees the
        # cuBLAS workspace of its capture stream, whose address the others hold.
        self.own_graphs: list[torch.cuda.CUDAGraph] = []
        self._captured_forward: object = None

    def has_new_forward(self) -> bool:
        """Whether the model's `forward` was replaced or hooked since the capture."""
        return self._captured_forward not in (None, forward_fingerprint(self))

    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        if scheduler_output.total_num_scheduled_tokens and self.has_new_forward():
            self.stop_using_ragged_graphs()
            self._captured_forward = object()  # They are gone even if it is put back.
        return super().execute_model(scheduler_output, *args, **kwargs)

    def dummy_batch(self, shape: Shape) -> InputBatch:
        """What a graph of this shape is captured on. It fills the input buffers."""
        batch = InputBatch.make_dummy(
            rows_of(shape),
            shape.num_tokens,
            self.input_buffers,
            max_query_len=shape.uniform_token_count or shape.num_tokens,
        )
        batch.seq_lens_cpu_upper_bound.fill_(self.max_model_len)
        return batch

    def ragged_shapes(self) -> list[Shape]:
        manager = self.cudagraph_manager
        assert manager is not None
        in_use = manager.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        return list(filter(is_ragged, manager.graphs)) if in_use else []

    def max_ragged_tokens(self) -> int:
        return max((shape.num_tokens for shape in self.ragged_shapes()), default=0)

    def stop_using_ragged_graphs(self) -> None:
        drafters = getattr(self.speculator, "prefill_cudagraph_manager", None)
        for manager in filter(None, [self.cudagraph_manager, drafters]):
            manager.stop_using_ragged_graphs()

    def supports_ragged_cudagraphs(self, support: AttentionCGSupport) -> bool:
        return super().supports_ragged_cudagraphs(
            support
        ) and not why_model_keeps_vllms_graphs(self)

    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState,
        batch_desc: Shape,
        num_active_loras: int,
    ) -> InputBatch:
        batch = super().prepare_inputs(
            scheduler_output, batch_req_state, batch_desc, num_active_loras
        )
        if is_ragged(batch_desc):
            # As at capture, so FlashAttention 3 plans for the kernel in the graph.
            batch.max_query_len = batch_desc.num_tokens
        return batch

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        assert self.cudagraph_manager is not None
        if self.cudagraph_manager.cudagraph_mode != CUDAGraphMode.FULL_AND_RAGGED:
            return super().capture_model(profile_only=profile_only)
        self._drop_graphs_that_do_not_fit()
        num_bytes = super().capture_model(profile_only=profile_only)
        max_tokens = 0 if profile_only else self.max_ragged_tokens()
        if max_tokens and not passes("prompts", check_ragged_graph, self, max_tokens):
            self.stop_using_ragged_graphs()
        self._captured_forward = forward_fingerprint(self)
        return num_bytes

    def shutdown(self) -> None:
        self.own_graphs.clear()
        self._captured_forward = None
        super().shutdown()

    def _drop_graphs_that_do_not_fit(self) -> None:
        """Beforehand, since a rank that failed in a capture would hang the others."""
        torch.accelerator.empty_cache()
        free = torch.tensor(torch.accelerator.get_memory_info()[0], device="cpu")
        torch.distributed.all_reduce(
            free, torch.distributed.ReduceOp.MIN, get_tp_group().cpu_group
        )
        limit = int(free) // bytes_per_token(self.vllm_config)
        sizes = self.compilation_config.prefill_cudagraph_capture_token_sizes or []
        if max(sizes, default=0) <= limit:
            return
        logger.warning(
            "vllm-overlay: graphs for over %d tokens do not fit in the %d MiB that "
            "are free, so such steps run without one. A smaller KV cache makes room.",
            limit,
            int(free) >> 20,
        )
        manager: Any = self.cudagraph_manager
        with without_sizes(self.compilation_config, [n for n in sizes if n > limit]):
            self.cudagraph_manager = type(manager)(
                self.vllm_config,
                self.device,
                manager.cudagraph_mode,
                manager.decode_max_reqs,
            )
            self._size_drafters_graphs()

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self._size_drafters_graphs()

    def _size_drafters_graphs(self) -> None:
        """vLLM's own serve only the steps on its path, so they keep stock's sizes."""
        manager, config = self.cudagraph_manager, self.compilation_config
        assert manager is not None
        if self.speculator is not None:
            with without_sizes(
                config,
                config.extra_ragged_cudagraph_token_sizes,
                config.extra_decode_cudagraph_request_sizes,
            ):
                self.speculator.init_cudagraph_manager(manager.cudagraph_mode)
