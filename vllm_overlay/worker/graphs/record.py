"""The kernel that ends a step's sampling."""

from typing import NamedTuple

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.states import RequestState

from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.slots import Columns, is_parking_id

_BLOCK_SIZE = 128


class SampledTokens(NamedTuple):
    token_ids: torch.Tensor  # [num_rows, decode_len]
    counts: torch.Tensor | None  # [num_rows], or None with no drafts
    logprobs: LogprobsTensors | None  # [num_rows * decode_len, ...]


@triton.jit(do_not_specialize=["first_row", "num_rows"])
def _record_step_kernel(
    results_ptr,  # [MAX_STEPS, max_num_reqs, DECODE_LEN, result_width]
    results_step_stride,
    result_width,
    step_token_ids_ptr,  # [max_num_reqs, DECODE_LEN]
    step_ptr,  # [1]
    steps_left_ptr,  # [max_num_reqs]
    idx_mapping_ptr,  # [max_num_reqs]
    num_drafts_ptr,  # [max_num_reqs]
    num_sampled_ptr,  # [max_num_reqs]
    num_rejected_ptr,  # [max_num_reqs]
    parking_ids_ptr,  # [max_num_reqs, NUM_PARKING_IDS]
    max_len_ptr,  # [max_num_reqs]
    total_len_ptr,  # [max_num_reqs]
    sampled_ptr,  # [num_rows, DECODE_LEN]
    counts_ptr,  # [num_rows]
    ranks_ptr,  # [num_rows * DECODE_LEN]
    logprob_ids_ptr,  # [num_rows * DECODE_LEN, WIDTH]
    logprobs_ptr,  # [num_rows * DECODE_LEN, WIDTH]
    first_row,
    num_rows,
    DECODE_LEN: tl.constexpr,
    NUM_PARKING_IDS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    in_batch = index < num_rows
    row = tl.where(in_batch, first_row + index, 0)
    slot = tl.load(idx_mapping_ptr + row)
    count = tl.load(num_sampled_ptr + row, mask=in_batch, other=0)
    steps_left = tl.load(steps_left_ptr + row, mask=in_batch, other=0)
    if DECODE_LEN > 1:
        count *= tl.load(counts_ptr + index, mask=in_batch, other=0)
    num_kept = tl.minimum(
        count, tl.load(max_len_ptr + slot) - tl.load(total_len_ptr + slot)
    )

    step_results_ptr = results_ptr + tl.load(step_ptr) * results_step_stride
    for i in tl.static_range(DECODE_LEN):
        logit = index * DECODE_LEN + i
        is_sampled = i < count
        token = tl.load(sampled_ptr + logit, mask=is_sampled, other=-1)
        result_ptr = step_results_ptr + (row * DECODE_LEN + i) * result_width
        tl.store(result_ptr, token, mask=in_batch)
        tl.store(step_token_ids_ptr + row * DECODE_LEN + i, token, mask=in_batch)
        if i < DECODE_LEN - 1:
            stops = is_parking_id(parking_ids_ptr, slot, token, NUM_PARKING_IDS)
            num_kept = tl.where(stops, tl.minimum(num_kept, i + 1), num_kept)
        if WIDTH > 0:
            rank = tl.load(ranks_ptr + logit, mask=is_sampled)
            tl.store(result_ptr + 1, rank, mask=is_sampled)
            column = tl.arange(0, PADDED_WIDTH)[None, :]
            mask = is_sampled[:, None] & (column < WIDTH)
            source = logit[:, None] * WIDTH + column
            pair_ptr = result_ptr[:, None] + 2 + 2 * column
            logprobs = tl.load(logprobs_ptr + source, mask=mask)
            tl.store(pair_ptr, tl.load(logprob_ids_ptr + source, mask=mask), mask=mask)
            tl.store(pair_ptr + 1, logprobs.to(tl.int32, bitcast=True), mask=mask)

    # Several warps may hold one row, and all must read its counts before any writes.
    tl.debug_barrier()
    tl.store(steps_left_ptr + row, steps_left - 1, mask=in_batch)
    if DECODE_LEN > 1:
        num_rejected = tl.load(num_drafts_ptr + row) + 1 - num_kept
        num_rejected = tl.where(count > 0, num_rejected, 0)
        tl.store(num_sampled_ptr + row, num_kept, mask=in_batch)
        tl.store(num_rejected_ptr + row, num_rejected, mask=in_batch)


def record_step(
    buffers: BurstBuffers,
    slots: Columns[torch.Tensor],
    states: RequestState,
    rows: slice,
    sampled: SampledTokens,
) -> None:
    """Write this step's layer of `buffers.results`, and what the requests advance by.

    They stop at a stop token or their length limit. The results do not, since vLLM
    counts the drafts accepted past a stop.
    """
    num_rows, logprobs = len(sampled.token_ids), sampled.logprobs
    width = 0 if logprobs is None else logprobs.logprobs.shape[1]
    _record_step_kernel[(triton.cdiv(num_rows, _BLOCK_SIZE),)](
        buffers.results,
        buffers.results.stride(0),
        buffers.results.stride(2),
        buffers.step_token_ids,
        buffers.step,
        buffers.steps_left,
        buffers.idx_mapping,
        buffers.num_drafts,
        buffers.num_sampled,
        buffers.num_rejected,
        slots.parking_ids,
        slots.max_len,
        states.total_len.gpu,
        sampled.token_ids,
        sampled.counts,
        None if logprobs is None else logprobs.selected_token_ranks,
        None if logprobs is None else logprobs.logprob_token_ids.contiguous(),
        None if logprobs is None else logprobs.logprobs.contiguous(),
        rows.start,
        num_rows,
        DECODE_LEN=buffers.decode_len,
        NUM_PARKING_IDS=slots.parking_ids.shape[1],
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(max(width, 1)),
        BLOCK_SIZE=_BLOCK_SIZE,
    )
