"""The graphs that turn a step's hidden states into tokens, and record them."""

from collections.abc import Iterable, Iterator

import torch
from vllm.utils.math_utils import cdiv, round_down, round_up
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.plan import MAX_LOGPROBS, NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.worker.adapters.lora import Lora
from vllm_overlay.worker.grammar.masks import MaskTable
from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.forward import manager_of
from vllm_overlay.worker.graphs.logit_rows import LogitRows, lay_out_logits
from vllm_overlay.worker.graphs.record import record_step
from vllm_overlay.worker.graphs.sampler import copies_logits, sample
from vllm_overlay.worker.graphs.slots import Columns

# Each chunk reads the LM head anew. With this many logits, that takes less time than
# the arithmetic does.
_MAX_HEAD_LOGITS = 512
# Processed logits get this share of the memory that the weights leave, up to a limit.
_FP32_SHARE, _MAX_FP32_BYTES = 1 / 300, 128 << 20
MIN_CHUNK_ROWS = 4


def all_kinds(max_logprobs: int, has_drafts: bool) -> list[SamplerKind]:
    """Cheapest first."""
    widths = sorted({NO_LOGPROBS, 0, min(max_logprobs, MAX_LOGPROBS)})
    _, *levels = Processing
    kinds = [SamplerKind(level, width) for width in widths for level in levels]
    # Only with drafts does temperature cost a pass over the logits.
    return [SamplerKind(Processing.NONE, NO_LOGPROBS)] * has_drafts + kinds


def sizes_for(kind: SamplerKind, decode_sizes: Iterable[int]) -> list[int]:
    """The numbers of rows that get a graph of this kind."""
    sizes = sorted(set(decode_sizes))
    is_rare = kind.processing == Processing.ALL or kind.num_logprobs != NO_LOGPROBS
    return _thinned(sizes) if is_rare else sizes


class BatchSampler:
    """What a sampling graph holds. There is one for each kind and number of rows."""

    def __init__(
        self,
        runner: GPUModelRunner,
        buffers: BurstBuffers,
        slots: Columns[torch.Tensor],
        masks: MaskTable,
        lora: Lora | None,
    ) -> None:
        self._runner, self._buffers = runner, buffers
        self._slots, self._masks, self._lora = slots, masks, lora
        room = torch.accelerator.get_memory_info()[1] - runner.model_memory_usage
        num_bytes = min(room * _FP32_SHARE, _MAX_FP32_BYTES)
        self._max_fp32_logits = int(num_bytes / (4 * runner.vocab_size))

    def sample(self, kind: SamplerKind, num_rows: int) -> None:
        """In chunks, because the graphs' memory comes out of the KV cache."""
        runner, buffers, length = self._runner, self._buffers, self._buffers.decode_len
        all_hidden_states = manager_of(runner).hidden_states
        assert all_hidden_states is not None
        max_logits = _MAX_HEAD_LOGITS
        if copies_logits(runner, kind):
            max_logits = self._max_fp32_logits
        for rows in _chunks(slice(0, num_rows), _MAX_HEAD_LOGITS // length):
            layout = lay_out_logits(buffers, self._slots, runner.input_buffers, rows)
            hidden_states = all_hidden_states[layout.indices]
            if self._lora:
                self._lora.prepare_logits(layout.slots)
            logits = runner.model_state.compute_sample_logits(hidden_states)
            if runner.masked_token_ids is not None:
                logits.index_fill_(-1, runner.masked_token_ids, float("-inf"))
            self._masks.apply(rows, logits, layout.input_ids)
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
        runner, buffers, slots = self._runner, self._buffers, self._slots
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
    limit = max(round_down(limit, MIN_CHUNK_ROWS), MIN_CHUNK_ROWS)
    total = rows.stop - rows.start
    size = round_up(cdiv(total, cdiv(total, limit)), MIN_CHUNK_ROWS)
    for start in range(rows.start, rows.stop, size):
        yield slice(start, min(start + size, rows.stop))


def _thinned(sizes: list[int]) -> list[int]:
    """Fewer graphs for the rarer kinds, at up to a quarter more padding."""
    kept = [sizes[-1]]
    for size in reversed(sizes[:-1]):
        if size * 1.25 < kept[-1]:
            kept.append(size)
    return kept[::-1]
