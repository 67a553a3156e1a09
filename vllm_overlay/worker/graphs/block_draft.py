"""The draft graphs of DFlash and DSpark, which draft a whole block in one pass.

Their `propose` stores KV for the target's tokens, at a cost that goes by tokens. It
then runs a block of queries for every row, padding too. A ragged shape has room for
far more rows than most batches, so its graph only stores the KV. The graph for as many
decoding rows then drafts, after storing the first tokens' KV once more.
"""

import bisect
import functools
from typing import Any, NamedTuple

import torch
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

from vllm_overlay.worker.graphs.draft import DraftGraphs, Replayable, propose
from vllm_overlay.worker.graphs.forward import (
    Shape,
    is_ragged,
    max_ragged_tokens,
    rows_of,
)

_UNUSED = AttentionState({}, {})  # These drafters build their own.


def drafts_blocks(runner: GPUModelRunner) -> bool:
    return isinstance(runner.speculator, DFlashSpeculator)


class _StoreThenDraft(NamedTuple):
    store: torch.cuda.CUDAGraph
    draft: torch.cuda.CUDAGraph

    def replay(self) -> None:
        self.store.replay()
        self.draft.replay()


class BlockDraftGraphs(DraftGraphs):
    """One graph for each of the target's.

    A parked or padded row has slot -1. It drafts from position 0, and stores nothing.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._decode_shapes: list[Shape] = []  # by their rows

    def graph(self, shape: Shape, num_rows: int) -> Replayable:
        own = self._graphs[shape, rows_of(shape)]
        if not is_ragged(shape):
            return own
        index = bisect.bisect_left(self._decode_shapes, num_rows, key=rows_of)
        decode = self._decode_shapes[index]
        return _StoreThenDraft(own, self._graphs[decode, rows_of(decode)])

    def capture(self, shape: Shape) -> None:
        runner = self._runner
        self._park_all_rows()
        if is_ragged(shape):
            # Every row's queries are laid out, even where they do not run.
            max_rows = runner.max_num_tokens // self._buffers.decode_len
            batch = self._worst_batch(shape, min(rows_of(shape), max_rows))
            work = functools.partial(self._store_kv, batch)
        else:
            batch = self._worst_batch(shape, rows_of(shape))
            # The input kernel's grid must reach the end of a ragged step's longest row.
            longest = max(max_ragged_tokens(runner), self._buffers.decode_len)
            batch.num_scheduled_tokens[0] = longest
            work = functools.partial(self._propose, batch, _UNUSED)
            bisect.insort(self._decode_shapes, shape, key=rows_of)
        self._graphs[shape, rows_of(shape)] = self._capture(work, is_ragged(shape))

    def _store_kv(self, batch: InputBatch) -> None:
        propose(self._runner, batch, _UNUSED, self._buffers, self._slots, num_drafts=0)
