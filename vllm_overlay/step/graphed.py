"""A step, as graphs: prepare, vLLM's own forward pass, sample, and any drafter.

Frozen at capture: the padded numbers of rows and tokens, the kind of sampling,
`max_model_len` as the longest sequence, and every address. Read at replay: vLLM's
request state and block tables, the slot table, the masks, and the burst's buffers.
"""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_overlay.draft.graph import DraftGraphs
from vllm_overlay.grammar.guide import Guide, Guided
from vllm_overlay.grammar.masks import MaskTable
from vllm_overlay.graphs.runner import RaggedRunner, Shape, is_ragged, rows_of
from vllm_overlay.step.begin import begin_step
from vllm_overlay.step.buffers import BurstBuffers, Rows
from vllm_overlay.step.capture import capture
from vllm_overlay.step.kinds import NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.step.logit_rows import LogitRows, lay_out_logits
from vllm_overlay.step.record import record_step
from vllm_overlay.step.sampling import copies_logits, sample
from vllm_overlay.step.slots import SlotTable
from vllm_overlay.step.upload import PackedUpload

# Each chunk reads the LM head anew. With this many logits, that takes less time than
# the arithmetic does.
_MAX_HEAD_LOGITS = 512
_FP32_SHARE = 1 / 300  # of the memory that the weights leave, for processed logits


class Staged(NamedTuple):
    """A batch whose plan is on the device."""

    req_ids: list[str]  # by row
    rows: Rows
    shape: Shape

    @property
    def num_steps(self) -> int:
        return int(self.rows.num_steps.max())


class GraphedStep:
    def __init__(self, runner: RaggedRunner, guide: Guide) -> None:
        assert runner.cudagraph_manager is not None
        self.runner = runner
        self.manager = runner.cudagraph_manager
        self.slots = SlotTable(runner)
        self._guide, self.masks = guide, MaskTable(runner.vllm_config, runner.device)
        self.buffers = BurstBuffers(
            runner.max_num_reqs,
            runner.max_num_tokens,
            runner.decode_query_len,
            runner.device,
        )
        self._upload = PackedUpload(runner, [self.slots.words, self.buffers.plan])
        self.drafter, self.draft_slots = None, 0
        if runner.speculative_config is not None:
            self.drafter = DraftGraphs(runner, self.buffers, self.slots.gpu)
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
        self.ragged_shapes = runner.ragged_shapes()
        room = torch.accelerator.get_memory_info()[1] - runner.model_memory_usage
        self._max_fp32_logits = int(room * _FP32_SHARE / (4 * runner.vocab_size))
        self._prepare_graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._sample_graphs: dict[tuple[SamplerKind, int], torch.cuda.CUDAGraph] = {}
        self.sample_sizes: dict[SamplerKind, list[int]] = {}

    @property
    def max_step_tokens(self) -> int:
        """In a step with prompts, which has a graph if any such step does."""
        return self.runner.max_ragged_tokens() or self.runner.max_num_tokens

    # Replay

    def stage_decode(self, req_ids: list[str], num_steps: list[int]) -> Staged:
        slots = map(self.runner.req_states.req_id_to_index.__getitem__, req_ids)
        rows = self._decodes(np.fromiter(slots, np.intp), np.array(num_steps))
        self._stage(rows)
        return Staged(req_ids, rows, self.shapes[len(req_ids) - 1])

    def stage_mixed(self, output: SchedulerOutput) -> Staged:
        """vLLM orders the rows, and says whether they all compute as decodes."""
        batch, uniform_len = self.runner.gather_batch_req_state(output, dummy_run=False)
        assert batch is not None
        num_rows, query_lens = len(batch.req_ids), batch.num_scheduled_tokens
        if (num_drafts := batch.num_draft_tokens_np) is None:
            num_drafts = np.zeros(num_rows, np.intp)
        rows = Rows(batch.idx_mapping_np, query_lens, num_drafts, np.ones(num_rows))
        self._stage(rows)
        if uniform_len != self.buffers.decode_len:  # No other length has our graphs.
            uniform_len = None
        shape = self.manager.dispatch(num_rows, batch.num_tokens, uniform_len, 0)
        return Staged(batch.req_ids, rows, shape)

    def _decodes(self, slots: np.ndarray, num_steps: np.ndarray) -> Rows:
        query_lens = np.full(len(slots), self.buffers.decode_len)
        return Rows(slots, query_lens, query_lens - 1, num_steps)

    def _stage(self, rows: Rows) -> None:
        self.slots.stage()
        self.buffers.stage(rows)
        self._upload.launch()

    def run(
        self,
        staged: Staged,
        kind: SamplerKind,
        guided: Guided | None,
        after_step: Callable[[], None] | None = None,
    ) -> Iterator[torch.cuda.Event]:
        """With grammars, this yields before each wait for the step before."""
        shape, num_rows, guide = staged.shape, len(staged.req_ids), self._guide
        self.gather_block_tables(staged)
        prepare_graph = self.prepare_graph(shape)
        sample_graph = self.sample_graph(kind, num_rows)
        draft_graph = self.drafter and self.drafter.graph(shape, num_rows)
        if not guided:
            self.masks.clear()
        for _ in range(staged.num_steps):
            prepare_graph.replay()
            self.manager.run_fullgraph(shape)
            if guided:
                if guide.readback:
                    yield guide.readback.arrived
                self.masks.set(guide.make_masks(guided), guided.rows)
            sample_graph.replay()
            if draft_graph:
                draft_graph.replay()
            if guided:
                guide.read_back(guided, self.buffers.step_token_ids[:num_rows])
            if after_step:
                after_step()

    def gather_block_tables(self, staged: Staged) -> None:
        self.runner.block_tables.gather_block_tables(
            self.buffers.idx_mapping[: len(staged.req_ids)],
            num_reqs_padded=rows_of(staged.shape),
            num_computed_tokens=self.runner.req_states.num_computed_tokens.gpu,
        )

    def prepare_graph(self, shape: Shape) -> torch.cuda.CUDAGraph:
        return self._prepare_graphs[shape]

    def sample_graph(self, kind: SamplerKind, num_rows: int) -> torch.cuda.CUDAGraph:
        sizes = self.sample_sizes[kind]
        return self._sample_graphs[kind, sizes[bisect.bisect_left(sizes, num_rows)]]

    # Capture

    @property
    def capture_stream(self) -> torch.cuda.Stream | None:
        """Graphs share memory only within a stream. A drafter's has the most free."""
        drafters = getattr(self.runner.speculator, "decode_cudagraph_manager", None)
        return (drafters and drafters.capture_stream) or self.manager.capture_stream

    def all_shapes(self) -> list[Shape]:
        return list(dict.fromkeys([*self.ragged_shapes, *reversed(self.shapes)]))

    def capture_prepare(self, shape: Shape) -> None:
        prepare = functools.partial(self._prepare, self.runner.dummy_batch(shape))
        self._warm_up(prepare)
        self._prepare_graphs[shape] = capture(self.runner, prepare)

    def capture_sampling(self, kind: SamplerKind) -> None:
        sizes = sorted(set(map(rows_of, self.shapes)))
        if kind.processing == Processing.ALL or kind.num_logprobs != NO_LOGPROBS:
            sizes = _thinned(sizes)
        assert self.manager.hidden_states is not None
        self.manager.hidden_states.normal_()
        self._warm_up(functools.partial(self._sample, kind, sizes[0]))
        # The smaller graphs reuse the largest one's memory.
        for size in reversed(sizes):
            graph = capture(self.runner, functools.partial(self._sample, kind, size))
            self._sample_graphs[kind, size] = graph
        self.sample_sizes[kind] = sizes

    def _warm_up(self, work: Callable[[], None]) -> None:
        """Compile kernels and allocate workspaces outside the capture."""
        # No request holds this slot yet, and admission resets what a step changes.
        self._stage(self._decodes(np.zeros(1, np.intp), np.ones(1, np.intp)))
        self.buffers.step.zero_()
        work()

    # What the graphs hold

    def _prepare(self, batch: InputBatch) -> None:
        runner, buffers, state = self.runner, self.buffers, self.runner.model_state
        assert isinstance(state, DefaultModelState)
        num_rows, num_tokens = (
            batch.num_reqs_after_padding,
            batch.num_tokens_after_padding,
        )
        begin_step(
            buffers, self.slots.gpu, runner.req_states, runner.input_buffers, num_tokens
        )
        slot_mappings = runner.block_tables.compute_slot_mappings(
            buffers.live_idx_mapping[:num_rows],
            batch.query_start_loc,
            batch.positions,
            num_tokens_padded=num_tokens,
        )
        # For its side effect: FlashAttention 3 refreshes its schedule on the device.
        state.prepare_attn(
            batch,
            CUDAGraphMode.FULL,
            tuple(table[:num_rows] for table in runner.block_tables.input_block_tables),
            slot_mappings,
            runner.attn_groups,
            runner.kv_cache_config,
        )
        if runner.uses_inputs_embeds:
            state.dummy_inputs_embeds(num_tokens, batch.input_ids)  # Embeds these ids.
        if state.rope_state is not None:
            slots = buffers.idx_mapping[buffers.token_rows[:num_tokens]]
            state.rope_state.get_positions(num_tokens).copy_(
                batch.positions + self.slots.gpu.mrope_delta[slots]
            )

    def _sample(self, kind: SamplerKind, num_rows: int) -> None:
        """In chunks, because the graphs' memory comes out of the KV cache."""
        runner, buffers, length = self.runner, self.buffers, self.buffers.decode_len
        assert self.manager.hidden_states is not None
        max_logits = _MAX_HEAD_LOGITS
        if copies_logits(runner, kind):
            max_logits = self._max_fp32_logits
        for rows in _chunks(slice(0, num_rows), _MAX_HEAD_LOGITS // length):
            layout = lay_out_logits(buffers, self.slots.gpu, runner.input_buffers, rows)
            hidden_states = self.manager.hidden_states[layout.indices]
            logits = runner.model_state.compute_sample_logits(hidden_states)
            if runner.masked_token_ids is not None:
                logits.index_fill_(-1, runner.masked_token_ids, float("-inf"))
            self.masks.apply(rows, logits, layout.input_ids)
            for part in _chunks(rows, max_logits // length):
                own = slice(
                    *((row - rows.start) * length for row in (part.start, part.stop))
                )
                part_layout = LogitRows._make(column[own] for column in layout)
                self._sample_rows(kind, part, part_layout, logits[own])
            del logits  # So that the next chunk takes its memory.

    def _sample_rows(
        self, kind: SamplerKind, rows: slice, layout: LogitRows, logits: torch.Tensor
    ) -> None:
        runner, buffers, slots = self.runner, self.buffers, self.slots.gpu
        sampled = sample(runner, slots, buffers, kind, layout, logits)
        record_step(buffers, slots, runner.req_states, rows, sampled)
        runner.postprocess_sampled(
            buffers.live_idx_mapping[rows],
            sampled.token_ids,
            buffers.num_sampled[rows],
            buffers.num_rejected[rows],
            runner.input_buffers.query_start_loc[rows.start :],
        )


def _chunks(rows: slice, limit: int) -> Iterator[slice]:
    """Even, and aligned: Triton compiles a kernel anew for an unaligned pointer."""
    limit, total = max(round_down(limit, 4), 4), rows.stop - rows.start
    size = round_up(cdiv(total, cdiv(total, limit)), 4)
    for start in range(rows.start, rows.stop, size):
        yield slice(start, min(start + size, rows.stop))


def _thinned(sizes: list[int]) -> list[int]:
    """Fewer graphs for the rarer kinds, at up to a quarter more padding."""
    kept = [sizes[-1]]
    for size in reversed(sizes[:-1]):
        if size * 1.25 < kept[-1]:
            kept.append(size)
    return kept[::-1]
