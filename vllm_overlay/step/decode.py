"""The decode step, as three graphs: prepare, vLLM's own forward pass, and sample.

Frozen at capture: the padded batch size, the kind of sampling, `max_model_len` as the
longest sequence, and every address. Read at replay: vLLM's request state and block
tables, the slot table, and the burst's buffers.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from vllm.compilation.cudagraph_pool import capture_pool
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_overlay.step.buffers import BurstBuffers
from vllm_overlay.step.kernels import begin_step, record_step
from vllm_overlay.step.kinds import NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.step.sampling import sample
from vllm_overlay.step.slots import SlotTable

Shape = BatchExecutionDescriptor


class DecodeStep:
    def __init__(self, runner: GPUModelRunner) -> None:
        assert runner.cudagraph_manager is not None
        self.runner = runner
        self.manager = runner.cudagraph_manager
        self.slots = SlotTable(runner)
        self.buffers = BurstBuffers(runner.max_num_reqs, runner.device)

        # shapes[n - 1] is the forward graph that vLLM would pick for n decoding rows.
        self.shapes: list[Shape] = []
        for num_rows in range(1, runner.max_num_reqs + 1):
            shape = self.manager.dispatch(num_rows, num_rows, 1, 0, max_query_len=1)
            if shape.cg_mode != CUDAGraphMode.FULL or shape not in self.manager.graphs:
                break
            self.shapes.append(shape)
        self._prepare_graphs: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._sample_graphs: dict[tuple[SamplerKind, int], torch.cuda.CUDAGraph] = {}
        self.sample_sizes: dict[SamplerKind, list[int]] = {}

    # Replay

    def run(
        self, idx_mapping_np: np.ndarray, kind: SamplerKind, num_steps: int
    ) -> None:
        shape = self.stage(idx_mapping_np)
        prepare_graph = self.prepare_graph(shape)
        sample_graph = self.sample_graph(kind, len(idx_mapping_np))
        for _ in range(num_steps):
            prepare_graph.replay()
            self.manager.run_fullgraph(shape)
            sample_graph.replay()

    def stage(self, idx_mapping_np: np.ndarray) -> Shape:
        """Put in place all that stays the same through a burst."""
        num_rows = len(idx_mapping_np)
        shape = self.shapes[num_rows - 1]
        self.slots.upload()
        self.buffers.upload(idx_mapping_np)
        self.runner.block_tables.gather_block_tables(
            self.buffers.idx_mapping[:num_rows],
            num_reqs_padded=_num_rows(shape),
            num_computed_tokens=self.runner.req_states.num_computed_tokens.gpu,
        )
        return shape

    def prepare_graph(self, shape: Shape) -> torch.cuda.CUDAGraph:
        return self._prepare_graphs[shape]

    def sample_graph(self, kind: SamplerKind, num_rows: int) -> torch.cuda.CUDAGraph:
        sizes = self.sample_sizes[kind]
        return self._sample_graphs[kind, sizes[bisect.bisect_left(sizes, num_rows)]]

    # Capture

    def capture_prepare(self) -> None:
        for shape in dict.fromkeys(reversed(self.shapes)):
            batch = InputBatch.make_dummy(
                _num_rows(shape),
                shape.num_tokens,
                self.runner.input_buffers,
                uniform_token_count=1,
            )
            batch.seq_lens_cpu_upper_bound.fill_(self.runner.max_model_len)
            prepare = functools.partial(self._prepare, batch)
            self._warm_up(prepare)
            self._prepare_graphs[shape] = self._capture(prepare)

    def capture_sampling(self, kind: SamplerKind) -> None:
        sizes = sorted(set(map(_num_rows, self.shapes)))
        if kind.processing == Processing.ALL or kind.num_logprobs != NO_LOGPROBS:
            sizes = _thinned(sizes)
        self._warm_up(functools.partial(self._sample, kind, sizes[0]))
        for size in reversed(
            sizes
        ):  # The smaller graphs reuse the largest one's memory.
            graph = self._capture(functools.partial(self._sample, kind, size))
            self._sample_graphs[kind, size] = graph
        self.sample_sizes[kind] = sizes

    def _warm_up(self, work: Callable[[], None]) -> None:
        """Compile kernels and allocate workspaces outside the capture."""
        assert self.manager.hidden_states is not None
        self.manager.hidden_states.normal_()
        # No slot has a length limit above 0 yet, so this row parks and is harmless.
        self.stage(np.zeros(1, np.intp))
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
            delta = self.slots.gpu.mrope_delta[buffers.idx_mapping[:num_rows]]
            state.rope_state.get_positions(num_rows).copy_(
                batch.positions[:num_rows] + delta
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
            num_sampled=buffers.ones,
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
