"""A step, as three graphs: prepare, vLLM's own forward pass, and sample.

Frozen at capture: the padded numbers of rows and tokens, the kind of sampling,
`max_model_len` as the longest sequence, and every address. Read at replay: vLLM's
request state and block tables, the slot table, and the burst's buffers.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_overlay.graphs.runner import RaggedRunner, Shape, is_ragged
from vllm_overlay.step.buffers import BurstBuffers
from vllm_overlay.step.kernels import begin_step, record_step
from vllm_overlay.step.kinds import NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.step.sampling import sample
from vllm_overlay.step.slots import SlotTable
from vllm_overlay.step.upload import PackedUpload


class Staged(NamedTuple):
    """A batch whose plan is on the device."""

    req_ids: list[str]  # by row
    shape: Shape


class GraphedStep:
    def __init__(self, runner: RaggedRunner) -> None:
        assert runner.cudagraph_manager is not None
        self.runner = runner
        self.manager = runner.cudagraph_manager
        self.slots = SlotTable(runner)
        self.buffers = BurstBuffers(
            runner.max_num_reqs, runner.max_num_tokens, runner.device
        )
        self._upload = PackedUpload(runner, [self.slots.words, self.buffers.plan])

        # shapes[n - 1] is the forward graph that vLLM would pick for n decoding rows.
        # Ragged graphs serve only if there are no others.
        self.shapes: list[Shape] = []
        for num_rows in range(1, runner.max_num_reqs + 1):
            shape = self.manager.dispatch(num_rows, num_rows, 1, 0, max_query_len=1)
            if shape.cg_mode != CUDAGraphMode.FULL or (
                is_ragged(shape) and self.manager.cudagraph_mode.separate_routine()
            ):
                break
            self.shapes.append(shape)
        self.ragged_shapes = list(filter(is_ragged, self.manager.graphs))
        self._prepare_graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._sample_graphs: dict[tuple[SamplerKind, int], torch.cuda.CUDAGraph] = {}
        self.sample_sizes: dict[SamplerKind, list[int]] = {}

    # Replay

    def stage_decode(self, req_ids: list[str]) -> Staged:
        slots = map(self.runner.req_states.req_id_to_index.__getitem__, req_ids)
        self._stage(np.fromiter(slots, np.intp), np.ones(len(req_ids), np.intp))
        return Staged(req_ids, self.shapes[len(req_ids) - 1])

    def stage_prompts(self, output: SchedulerOutput) -> Staged:
        """vLLM orders the rows, and says whether they all compute as decodes."""
        batch, uniform_len = self.runner.gather_batch_req_state(output, dummy_run=False)
        assert batch is not None
        self._stage(batch.idx_mapping_np, batch.num_scheduled_tokens)
        shape = self.manager.dispatch(
            len(batch.req_ids), batch.num_tokens, uniform_len, 0
        )
        return Staged(batch.req_ids, shape)

    def _stage(self, idx_mapping_np: np.ndarray, query_lens: np.ndarray) -> None:
        self.slots.stage()
        self.buffers.stage(idx_mapping_np, query_lens)
        self._upload.launch()

    def run(self, staged: Staged, kind: SamplerKind, num_steps: int) -> None:
        self.gather_block_tables(staged)
        prepare_graph = self.prepare_graph(staged.shape)
        sample_graph = self.sample_graph(kind, len(staged.req_ids))
        for _ in range(num_steps):
            prepare_graph.replay()
            self.manager.run_fullgraph(staged.shape)
            sample_graph.replay()

    def gather_block_tables(self, staged: Staged) -> None:
        self.runner.block_tables.gather_block_tables(
            self.buffers.idx_mapping[: len(staged.req_ids)],
            num_reqs_padded=_num_rows(staged.shape),
            num_computed_tokens=self.runner.req_states.num_computed_tokens.gpu,
        )

    def prepare_graph(self, shape: Shape) -> torch.cuda.CUDAGraph:
        return self._prepare_graphs[shape]

    def sample_graph(self, kind: SamplerKind, num_rows: int) -> torch.cuda.CUDAGraph:
        sizes = self.sample_sizes[kind]
        return self._sample_graphs[kind, sizes[bisect.bisect_left(sizes, num_rows)]]

    # Capture

    def capture_prepare(self) -> None:
        for shape in dict.fromkeys([*self.ragged_shapes, *reversed(self.shapes)]):
            batch = InputBatch.make_dummy(
                _num_rows(shape),
                shape.num_tokens,
                self.runner.input_buffers,
                max_query_len=shape.uniform_token_count or shape.num_tokens,
            )
            batch.seq_lens_cpu_upper_bound.fill_(self.runner.max_model_len)
            prepare = functools.partial(self._prepare, batch)
            self._warm_up(prepare)
            self._prepare_graphs[shape] = self._capture(prepare)

    def capture_sampling(self, kind: SamplerKind) -> None:
        sizes = sorted(set(map(_num_rows, self.shapes)))
        if kind.processing == Processing.ALL or kind.num_logprobs != NO_LOGPROBS:
            sizes = _thinned(sizes)
        assert self.manager.hidden_states is not None
        self.manager.hidden_states.normal_()
        self._warm_up(functools.partial(self._sample, kind, sizes[0]))
        # The smaller graphs reuse the largest one's memory.
        for size in reversed(sizes):
            graph = self._capture(functools.partial(self._sample, kind, size))
            self._sample_graphs[kind, size] = graph
        self.sample_sizes[kind] = sizes

    def _warm_up(self, work: Callable[[], None]) -> None:
        """Compile kernels and allocate workspaces outside the capture."""
        # No request holds this slot yet, and admission resets what a step changes.
        self._stage(np.zeros(1, np.intp), np.ones(1, np.intp))
        self.buffers.step.zero_()
        work()

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Nothing made in a graph outlives its replay, so all share vLLM's pool.
        graph = torch.cuda.CUDAGraph()
        pool: Any
        with (
            capture_pool(self.manager.pool, self.runner.vllm_config) as pool,
            torch.cuda.graph(graph, pool, stream=torch.cuda.current_stream()),
        ):
            work()
        return graph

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
        runner, buffers = self.runner, self.buffers
        assert self.manager.hidden_states is not None
        hidden_states = self.manager.hidden_states[buffers.logits_indices[:num_rows]]
        logits = runner.model_state.compute_sample_logits(hidden_states)
        if runner.masked_token_ids is not None:
            logits.index_fill_(-1, runner.masked_token_ids, float("-inf"))
        sampled, logprobs = sample(runner, self.slots.gpu, buffers, kind, logits)
        runner.postprocess_sampled(
            buffers.live_idx_mapping[:num_rows],
            sampled.view(-1, 1),
            num_sampled=buffers.num_sampled,
            num_rejected=buffers.zeros,
            query_start_loc=runner.input_buffers.query_start_loc,
        )
        record_step(buffers, sampled, logprobs)


def _num_rows(shape: Shape) -> int:
    assert shape.num_reqs is not None
    return shape.num_reqs


def _thinned(sizes: list[int]) -> list[int]:
    """Fewer graphs for the rarer kinds, at up to a quarter more padding."""
    kept = [sizes[-1]]
    for size in reversed(sizes[:-1]):
        if size * 1.25 < kept[-1]:
            kept.append(size)
    return kept[::-1]
