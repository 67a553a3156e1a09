"""All draft steps in one graph: vLLM's own `propose`, captured whole, for any drafter.

Frozen at capture: the target's shape, the number of rows, the number of drafts, and
`max_model_len` as the longest sequence. Read at replay: the target's inputs, attention
metadata and hidden states, and the burst's buffers. The later draft steps derive their
attention metadata on the device.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Protocol

import numpy as np
import torch
from vllm.v1.worker.gpu.cudagraph_utils import (
    AttentionState,
    prepare_inputs_to_capture,
)
from vllm.v1.worker.gpu.input_batch import InputBatch, post_update
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.utils import get_drafter_hidden_states

from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.capture import GraphKeeper
from vllm_overlay.worker.graphs.forward import Shape, dummy_batch, is_ragged, rows_of
from vllm_overlay.worker.graphs.slots import Columns

# A ragged shape has room for far more rows than most batches, and the drafter runs
# them all. Up to the first size, reading its weights takes longer than that does.
_RAGGED_ROWS = (128, 512)


def _row_sizes(shape: Shape) -> list[int]:
    smaller = _RAGGED_ROWS if is_ragged(shape) else ()
    return [*(size for size in smaller if size < rows_of(shape)), rows_of(shape)]


class Replayable(Protocol):
    def replay(self) -> None: ...


class DraftGraphs:
    """The drafter's graphs: one for each of the target's, or up to three if ragged."""

    def __init__(
        self,
        runner: GPUModelRunner,
        buffers: BurstBuffers,
        slots: Columns[torch.Tensor],
        keeper: GraphKeeper,
    ) -> None:
        self._keeper = keeper
        self._runner, self._buffers, self._slots = runner, buffers, slots
        self._graphs: dict[tuple[Shape, int], torch.cuda.CUDAGraph] = {}
        self._warm: set[Hashable] = set()

    def graph(self, shape: Shape, num_rows: int) -> Replayable:
        sizes = _row_sizes(shape)
        return self._graphs[shape, sizes[bisect.bisect_left(sizes, num_rows)]]

    def capture(self, shape: Shape) -> None:
        runner = self._runner
        self._park_all_rows()
        for num_rows in reversed(_row_sizes(shape)):
            # The same buffers as in the target's graph, which the step has refreshed.
            attention = prepare_inputs_to_capture(
                rows_of(shape),
                shape.num_tokens,
                runner.model_state,
                runner.input_buffers,
                runner.block_tables,
                runner.attn_groups,
                runner.kv_cache_config,
                full_cudagraph=True,
                max_query_len=shape.uniform_token_count,
            )
            batch = self._worst_batch(shape, num_rows)
            propose = functools.partial(self._propose, batch, attention)
            regime = is_ragged(shape), num_rows == rows_of(shape)
            self._graphs[shape, num_rows] = self._capture(propose, regime)

    def _park_all_rows(self) -> None:
        """So that a warm-up writes no KV, and no drafts."""
        self._buffers.live_idx_mapping.fill_(-1)
        self._buffers.num_sampled.zero_()
        self._buffers.num_rejected.zero_()

    def _capture(
        self, work: Callable[[], None], regime: Hashable
    ) -> torch.cuda.CUDAGraph:
        """A regime's first shape is its largest, and sizes the workspaces."""
        if regime not in self._warm:
            self._warm.add(regime)
            work()  # This also compiles the kernels.
        return self._keeper.capture(work)

    def _worst_batch(self, shape: Shape, num_rows: int) -> InputBatch:
        """Its host arrays size the drafter's kernels for any batch of this shape."""
        query_lens = np.full(num_rows, shape.uniform_token_count or 0, np.int32)
        query_lens[0] += shape.num_tokens - query_lens.sum()
        batch = dummy_batch(self._runner, shape)
        return dataclasses.replace(
            batch,
            num_reqs=num_rows,
            # With micro-batching the drafter builds its own metadata from these.
            num_reqs_after_padding=num_rows,
            seq_lens=batch.seq_lens[:num_rows],
            idx_mapping=self._buffers.live_idx_mapping[:num_rows],
            num_scheduled_tokens=query_lens,
            query_start_loc_np=np.cumsum([0, *query_lens], dtype=np.int32),
        )

    def _propose(self, batch: InputBatch, attention: AttentionState) -> None:
        runner, buffers = self._runner, self._buffers
        drafts = propose(
            runner,
            batch,
            attention,
            buffers,
            self._slots,
            is_profile=True,  # This keeps it from replaying graphs of its own.
        )
        # With nothing sampled, this only stores the drafts, and skips parked rows.
        # `postprocess_sampled` would also reset a hybrid's count of accepted drafts.
        states = runner.req_states
        post_update(
            batch.idx_mapping,
            states.num_computed_tokens.gpu,
            states.last_sampled_tokens,
            output_bin_counts=None,
            sampled_tokens=drafts,
            num_sampled=buffers.zeros,
            num_rejected=buffers.zeros,
            query_start_loc=None,
            all_token_ids=states.all_token_ids.gpu,
            total_len=states.total_len.gpu,
            draft_tokens=drafts,
            draft_tokens_out=states.draft_tokens,
        )


def propose(
    runner: GPUModelRunner,
    batch: InputBatch,
    attention: AttentionState,
    buffers: BurstBuffers,
    slots: Columns[torch.Tensor],
    is_profile: bool = False,
    num_drafts: int | None = None,  # all, by default
) -> torch.Tensor:  # [num_rows, num_drafts]
    """Drafts that follow what the target's graph and the sampling graph left."""
    manager, num_tokens = runner.cudagraph_manager, batch.num_tokens_after_padding
    assert runner.speculator is not None
    assert manager is not None
    assert manager.hidden_states is not None
    assert attention.attn_metadata is not None
    with runner.draft_context():
        return runner.speculator.propose(
            batch,
            attention.attn_metadata,
            attention.slot_mappings,
            get_drafter_hidden_states(runner.model, manager.hidden_states[:num_tokens]),
            [states[:num_tokens] for states in manager.aux_hidden_states],
            buffers.num_sampled[: batch.num_reqs],
            buffers.num_rejected[: batch.num_reqs],
            runner.req_states.last_sampled_tokens,
            runner.req_states.next_prefill_tokens,
            slots.draft_temperature,
            slots.seed,
            is_profile=is_profile,
            num_speculative_tokens=num_drafts,
        )
