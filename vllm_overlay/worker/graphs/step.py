"""A step, as graphs: prepare, vLLM's own forward pass, sample, and any drafter.

Frozen at capture: the padded numbers of rows and tokens, the kind of sampling,
`max_model_len` as the longest sequence, and every address. Read at replay: vLLM's
request state and block tables, the slot table, the masks, and the burst's buffers.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.plan import SamplerKind, Segment
from vllm_overlay.worker.adapters import Adapters
from vllm_overlay.worker.grammar.masks import MaskTable
from vllm_overlay.worker.graphs.block_draft import BlockDraftGraphs, drafts_blocks
from vllm_overlay.worker.graphs.buffers import BurstBuffers, Rows
from vllm_overlay.worker.graphs.capture import GraphKeeper
from vllm_overlay.worker.graphs.draft import DraftGraphs, Replayable
from vllm_overlay.worker.graphs.forward import (
    Shape,
    is_ragged,
    manager_of,
    max_ragged_tokens,
    ragged_shapes,
    rows_of,
)
from vllm_overlay.worker.graphs.prepare import Preparer
from vllm_overlay.worker.graphs.sample import BatchSampler, sizes_for
from vllm_overlay.worker.graphs.slots import SlotTable
from vllm_overlay.worker.graphs.upload import PackedUpload


class StagedBatch(NamedTuple):
    """A segment whose rows are on the device, and the graphs for its steps."""

    req_ids: list[str]  # by row
    rows: Rows
    shape: Shape  # of the forward graph
    prepare: torch.cuda.CUDAGraph
    sample: torch.cuda.CUDAGraph
    draft: Replayable | None

    @property
    def num_steps(self) -> int:
        return int(self.rows.num_steps.max())


class StepGraphs:
    """Owns every graph of ours and its buffers, and picks those that serve a batch."""

    def __init__(
        self, runner: GPUModelRunner, adapters: Adapters, keeper: GraphKeeper
    ) -> None:
        self.runner, self.manager = runner, manager_of(runner)
        self._adapters, self._keeper, self.lora = adapters, keeper, adapters.lora
        self.slots = SlotTable(runner, adapters.state.position_deltas())
        self.masks = MaskTable(runner.vllm_config, runner.device)
        self.buffers = BurstBuffers(
            runner.max_num_reqs,
            runner.max_num_tokens,
            runner.decode_query_len,
            runner.device,
        )
        self._upload = PackedUpload(runner, [self.slots.words, self.buffers.plan])
        self._preparer = Preparer(runner, adapters, self.buffers, self.slots.gpu)
        self._sampler = BatchSampler(
            runner, self.buffers, self.slots.gpu, self.masks, self.lora
        )
        self.drafter, self.draft_slots = None, 0
        if runner.speculative_config is not None:
            graphs = BlockDraftGraphs if drafts_blocks(runner) else DraftGraphs
            self.drafter = graphs(runner, self.buffers, self.slots.gpu, keeper)
            self.draft_slots = runner.speculative_config.max_num_new_slots_for_drafting

        # shapes[n - 1] is the forward graph that vLLM would pick for n decoding rows.
        # Ragged graphs serve only if there are no others.
        self.shapes: list[Shape] = []
        length = runner.decode_query_len
        max_rows = runner.max_num_tokens // (length + self.draft_slots)
        for n in range(1, min(runner.max_num_reqs, max_rows) + 1):
            shape = self.manager.dispatch(n, n * length, length, 0, length)
            if shape.cg_mode != CUDAGraphMode.FULL or (
                is_ragged(shape) and self.manager.cudagraph_mode.separate_routine()
            ):
                break
            self.shapes.append(shape)
        # A shape's graphs of ours also serve its forward graphs with LoRAs.
        self.ragged_shapes = [
            shape for shape in ragged_shapes(runner) if not shape.num_active_loras
        ]
        self._prepare_graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._sample_graphs: dict[tuple[SamplerKind, int], torch.cuda.CUDAGraph] = {}
        self.sample_sizes: dict[SamplerKind, list[int]] = {}

    @property
    def max_step_tokens(self) -> int:
        """In a step with prompts, which has a graph if any such step does."""
        return max_ragged_tokens(self.runner) or self.runner.max_num_tokens

    # Replay

    def stage(self, segment: Segment, step: SchedulerOutput) -> StagedBatch:
        """`step` is the first of the segment's turn."""
        assert segment.sampler is not None
        if segment.is_burst:
            req_ids, slot_of = segment.req_ids, self.runner.req_states.req_id_to_index
            slots = np.fromiter(map(slot_of.__getitem__, req_ids), np.intp)
            rows = self._decodes(slots, np.array(segment.num_steps))
            shape = self.shapes[len(req_ids) - 1]
        else:
            req_ids, rows, shape = self._lay_out(step)
        for adapter in self._adapters.in_order():
            adapter.stage(rows.slots)
        self._upload_rows(rows)
        sizes = self.sample_sizes[segment.sampler]
        size = sizes[bisect.bisect_left(sizes, len(req_ids))]
        return StagedBatch(
            req_ids,
            rows,
            self._with_loras(shape, rows.slots),
            self._prepare_graphs[shape],
            self._sample_graphs[segment.sampler, size],
            self.drafter.graph(shape, len(req_ids)) if self.drafter else None,
        )

    def _lay_out(self, step: SchedulerOutput) -> tuple[list[str], Rows, Shape]:
        """vLLM orders the rows, and says whether they all compute as decodes."""
        batch, uniform_len = self.runner.gather_batch_req_state(step, dummy_run=False)
        assert batch is not None
        num_rows, query_lens = len(batch.req_ids), batch.num_scheduled_tokens
        if (num_drafts := batch.num_draft_tokens_np) is None:
            num_drafts = np.zeros(num_rows, np.intp)
        rows = Rows(batch.idx_mapping_np, query_lens, num_drafts, np.ones(num_rows))
        if uniform_len != self.buffers.decode_len:  # No other length has our graphs.
            uniform_len = None
        shape = self.manager.dispatch(num_rows, batch.num_tokens, uniform_len, 0)
        return batch.req_ids, rows, shape

    def _with_loras(self, shape: Shape, slots: np.ndarray) -> Shape:
        if not (num_active := self.lora and self.lora.count_active(slots)):
            return shape
        cases = self.manager.lora_capture_cases
        num_captured = cases[bisect.bisect_left(cases, num_active)]
        return dataclasses.replace(shape, num_active_loras=num_captured)

    def _decodes(self, slots: np.ndarray, num_steps: np.ndarray) -> Rows:
        query_lens = np.full(len(slots), self.buffers.decode_len)
        return Rows(slots, query_lens, query_lens - 1, num_steps)

    def _upload_rows(self, rows: Rows) -> None:
        self.slots.stage()
        self.buffers.stage(rows)
        self._upload.launch()

    def gather_block_tables(self, batch: StagedBatch) -> None:
        self.runner.block_tables.gather_block_tables(
            self.buffers.idx_mapping[: len(batch.req_ids)],
            num_reqs_padded=rows_of(batch.shape),
            num_computed_tokens=self.runner.req_states.num_computed_tokens.gpu,
        )

    def replay_forward(self, shape: Shape) -> None:
        self.manager.run_fullgraph(shape)

    # Capture

    @property
    def capture_stream(self) -> torch.cuda.Stream | None:
        """Graphs share memory only within a stream. A drafter's has the most free."""
        kind = "query" if drafts_blocks(self.runner) else "decode"
        drafters = getattr(self.runner.speculator, f"{kind}_cudagraph_manager", None)
        return (drafters and drafters.capture_stream) or self.manager.capture_stream

    def all_shapes(self) -> list[Shape]:
        return list(dict.fromkeys([*self.ragged_shapes, *reversed(self.shapes)]))

    def capture_prepare(self, shape: Shape) -> None:
        prepare = self._preparer.work_for(shape)
        self._warm_up(prepare)
        self._prepare_graphs[shape] = self._keeper.capture(prepare)

    def capture_sampling(self, kind: SamplerKind) -> None:
        sizes = sizes_for(kind, map(rows_of, self.shapes))
        assert self.manager.hidden_states is not None
        self.manager.hidden_states.normal_()
        self._warm_up(functools.partial(self._sample, kind, sizes[0]))
        # The smaller graphs reuse the largest one's memory.
        for size in reversed(sizes):
            work = functools.partial(self._sample, kind, size)
            self._sample_graphs[kind, size] = self._keeper.capture(work)
        self.sample_sizes[kind] = sizes

    def _sample(self, kind: SamplerKind, num_rows: int) -> None:
        self._adapters.state.before_sampling(self.buffers.live_idx_mapping[:num_rows])
        self._sampler.sample(kind, num_rows)

    def _warm_up(self, work: Callable[[], None]) -> None:
        """Compile kernels and allocate workspaces outside the capture."""
        # No request holds this slot yet, and admission resets what a step changes.
        self._upload_rows(self._decodes(np.zeros(1, np.intp), np.ones(1, np.intp)))
        self.buffers.step.zero_()
        work()
