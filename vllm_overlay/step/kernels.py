"""The two kernels that make a decode step feed itself."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from vllm_overlay.step.buffers import BurstBuffers
from vllm_overlay.step.slots import Columns

_BLOCK_ROWS = 128


@triton.jit(do_not_specialize=["num_tokens"])
def _begin_step_kernel(
    step_ptr,  # [1]
    num_rows_ptr,  # [1]
    idx_mapping_ptr,  # [max_num_reqs]
    live_idx_mapping_ptr,  # [max_num_reqs]
    parking_ids_ptr,  # [max_num_reqs, NUM_PARKING_IDS]
    max_len_ptr,  # [max_num_reqs]
    total_len_ptr,  # [max_num_reqs]
    num_computed_tokens_ptr,  # [max_num_reqs]
    last_sampled_tokens_ptr,  # [max_num_reqs]
    input_ids_ptr,  # [num_tokens]
    positions_ptr,  # [num_tokens]
    is_padding_ptr,  # [num_tokens]
    seq_lens_ptr,  # [max_num_reqs]
    query_start_loc_ptr,  # [max_num_reqs + 1]
    max_num_reqs,
    num_tokens,
    NUM_PARKING_IDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    if tl.program_id(0) == 0:
        tl.store(step_ptr, tl.load(step_ptr) + 1)

    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    num_rows = tl.load(num_rows_ptr)
    is_real = row < num_rows
    slot = tl.load(idx_mapping_ptr + row, mask=is_real, other=0)

    # A parked row samples nothing, so what parked it holds in every later step.
    token = tl.load(last_sampled_tokens_ptr + slot)
    parking_ids = tl.load(
        parking_ids_ptr
        + slot[:, None] * NUM_PARKING_IDS
        + tl.arange(0, NUM_PARKING_IDS)[None, :]
    )
    has_stopped = tl.max((parking_ids == token[:, None]).to(tl.int32), axis=1) > 0
    has_room = tl.load(total_len_ptr + slot) < tl.load(max_len_ptr + slot)
    is_live = is_real & has_room & ~has_stopped
    tl.store(
        live_idx_mapping_ptr + row, tl.where(is_live, slot, -1), mask=row < max_num_reqs
    )

    # A parked row attends to one token. That is cheap, and keeps its logits finite.
    position = tl.where(is_live, tl.load(num_computed_tokens_ptr + slot), 0)
    tl.store(input_ids_ptr + row, token, mask=is_real)
    tl.store(positions_ptr + row, position, mask=is_real)
    tl.store(is_padding_ptr + row, ~is_real, mask=row < num_tokens)
    tl.store(
        seq_lens_ptr + row, tl.where(is_real, position + 1, 0), mask=row < max_num_reqs
    )
    tl.store(
        query_start_loc_ptr + row, tl.minimum(row, num_rows), mask=row <= max_num_reqs
    )


def begin_step(
    buffers: BurstBuffers,
    slots: Columns[torch.Tensor],
    states: RequestState,
    inputs: InputBuffers,
    num_tokens: int,
) -> None:
    """Park the rows that have stopped, and write the model's inputs for the rest."""
    extent = max(states.max_num_reqs + 1, num_tokens)
    _begin_step_kernel[(triton.cdiv(extent, _BLOCK_ROWS),)](
        buffers.step,
        buffers.num_rows,
        buffers.idx_mapping,
        buffers.live_idx_mapping,
        slots.parking_ids,
        slots.max_len,
        states.total_len.gpu,
        states.num_computed_tokens.gpu,
        states.last_sampled_tokens,
        inputs.input_ids,
        inputs.positions,
        inputs.is_padding,
        inputs.seq_lens,
        inputs.query_start_loc,
        states.max_num_reqs,
        num_tokens,
        NUM_PARKING_IDS=slots.parking_ids.shape[1],
        BLOCK_ROWS=_BLOCK_ROWS,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _record_step_kernel(
    results_ptr,  # [MAX_STEPS, max_num_reqs, result_width]
    results_step_stride,
    results_row_stride,
    step_ptr,  # [1]
    live_idx_mapping_ptr,  # [num_rows]
    sampled_ptr,  # [num_rows]
    ranks_ptr,  # [num_rows]
    logprob_ids_ptr,  # [num_rows, WIDTH]
    logprobs_ptr,  # [num_rows, WIDTH]
    num_rows,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    in_batch = row < num_rows
    is_live = tl.load(live_idx_mapping_ptr + row, mask=in_batch, other=-1) >= 0
    result_ptr = (
        results_ptr + tl.load(step_ptr) * results_step_stride + row * results_row_stride
    )
    tl.store(
        result_ptr, tl.load(sampled_ptr + row, mask=is_live, other=-1), mask=in_batch
    )

    if WIDTH > 0:
        tl.store(result_ptr + 1, tl.load(ranks_ptr + row, mask=is_live), mask=is_live)
        column = tl.arange(0, PADDED_WIDTH)[None, :]
        mask = is_live[:, None] & (column < WIDTH)
        source = row[:, None] * WIDTH + column
        pair_ptr = result_ptr[:, None] + 2 + 2 * column
        logprobs = tl.load(logprobs_ptr + source, mask=mask)
        tl.store(pair_ptr, tl.load(logprob_ids_ptr + source, mask=mask), mask=mask)
        tl.store(pair_ptr + 1, logprobs.to(tl.int32, bitcast=True), mask=mask)


def record_step(
    buffers: BurstBuffers,
    sampled: torch.Tensor,  # [num_rows]
    logprobs: LogprobsTensors | None,
) -> None:
    """Write this step's layer of `buffers.results`."""
    width = 0 if logprobs is None else logprobs.logprobs.shape[1]
    _record_step_kernel[(triton.cdiv(len(sampled), _BLOCK_ROWS),)](
        buffers.results,
        buffers.results.stride(0),
        buffers.results.stride(1),
        buffers.step,
        buffers.live_idx_mapping,
        sampled,
        None if logprobs is None else logprobs.selected_token_ranks,
        None if logprobs is None else logprobs.logprob_token_ids.contiguous(),
        None if logprobs is None else logprobs.logprobs.contiguous(),
        len(sampled),
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(max(width, 1)),
        BLOCK_ROWS=_BLOCK_ROWS,
    )
