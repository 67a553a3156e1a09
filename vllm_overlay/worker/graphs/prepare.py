"""The graph that writes a step's inputs, so that it needs nothing from the host."""

import functools
from collections.abc import Callable

import torch
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.adapters import Adapters
from vllm_overlay.worker.adapters.base import StepInputs
from vllm_overlay.worker.graphs.begin import begin_step
from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.forward import Shape, dummy_batch
from vllm_overlay.worker.graphs.slots import Columns


class Preparer:
    """What the prepare graph holds. There is one such graph for each forward graph."""

    def __init__(
        self,
        runner: GPUModelRunner,
        adapters: Adapters,
        buffers: BurstBuffers,
        slots: Columns[torch.Tensor],
    ) -> None:
        self.runner, self.buffers = runner, buffers
        self._adapters, self._slots = adapters, slots

    def work_for(self, shape: Shape) -> Callable[[], None]:
        batch = dummy_batch(self.runner, shape)
        batch.idx_mapping = self.buffers.live_idx_mapping[: batch.num_reqs]
        return functools.partial(self._prepare, batch)

    def _prepare(self, batch: InputBatch) -> None:
        runner, buffers, slots = self.runner, self.buffers, self._slots
        num_tokens = batch.num_tokens_after_padding
        begin_step(buffers, slots, runner.req_states, runner.input_buffers, num_tokens)
        slot_mappings = runner.block_tables.compute_slot_mappings(
            batch.idx_mapping,
            batch.query_start_loc,
            batch.positions,
            num_tokens_padded=num_tokens,
        )
        inputs = StepInputs(
            batch,
            slot_mappings,
            buffers.idx_mapping,
            buffers.token_rows[:num_tokens],
            slots.position_delta,
        )
        for adapter in self._adapters.in_order():
            adapter.prepare(inputs)
