"""The two kernels that make a step feed itself."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from vllm_overlay.step.buffers import BurstBuffers
from vllm_overlay.step.slots import Columns

_BLOCK_ROWS = 128


@triton.jit(do_not_specialize=["num_padded"])
def _begin_step_kernel(
    step_ptr,  # [1]
    num_rows_ptr,  # [1]
    num_tokens_ptr,  # [1]
    token_rows_ptr,  # [num_tokens]
    logits_indices_ptr,  # [max_num_reqs]
    idx_mapping_ptr,  # [max_num_reqs]
    live_idx_mapping_ptr,  # [max_num_reqs]
    num_sampled_ptr,  # [max_num_reqs]
    parking_ids_ptr,  # [max_num_reqs, NUM_PARKING_IDS]
    max_len_ptr,  # [max_num_reqs]
    prefill_len_ptr,  # [max_num_reqs]
    total_len_ptr,  # [max_num_reqs]
    num_computed_tokens_ptr,  # [max_num_reqs]
    last_sampled_tokens_ptr,  # [max_num_reqs]
    all_token_ids_ptr,  # [max_num_reqs, max_model_len]
    all_token_ids_stride,
    input_ids_ptr,  # [num_padded]
    positions_ptr,  # [num_padded]
    is_padding_ptr,  # [num_padded]
    seq_lens_ptr,  # [max_num_reqs]
    query_start_loc_ptr,  # [max_num_reqs + 1]
    max_num_reqs,
    num_padded,
    NUM_PARKING_IDS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    if tl.program_id(0) == 0:
        tl.store(step_ptr, tl.load(step_ptr) + 1)
        tl.store(query_start_loc_ptr, 0)

    # A lane serves the token at its index, and the padding row at its index.
    index = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    num_tokens = tl.load(num_tokens_ptr)
    is_real = index < num_tokens
    row = tl.load(token_rows_ptr + index, mask=is_real, other=0)
    slot = tl.load(idx_mapping_ptr + row)
    start = tl.load(logits_indices_ptr + row - 1, mask=row > 0, other=-1) + 1
    num_computed = tl.load(num_computed_tokens_ptr + slot)
    prefill_len = tl.load(prefill_len_ptr + slot)
    is_prompt = num_computed < prefill_len

    # A parked row samples nothing, so what parked it holds in every later step.
    token = tl.load(last_sampled_tokens_ptr + slot)
    parking_ids = tl.load(
        parking_ids_ptr
        + slot[:, None] * NUM_PARKING_IDS
        + tl.arange(0, NUM_PARKING_IDS)[None, :]
    )
    has_stopped = tl.max((parking_ids == token[:, None]).to(tl.int32), axis=1) > 0
    has_room = tl.load(total_len_ptr + slot) < tl.load(max_len_ptr + slot)
    is_live = is_prompt | (has_room & ~has_stopped)

    # A parked row attends to one token. That is cheap, and keeps its logits finite.
    position = tl.where(is_live, num_computed + index - start, 0)
    prompt_token = tl.load(
        all_token_ids_ptr + slot * all_token_ids_stride + position,
        mask=is_real & is_prompt,
    )
    tl.store(
        input_ids_ptr + index, tl.where(is_prompt, prompt_token, token), mask=is_real
    )
    tl.store(positions_ptr + index, position, mask=is_real)
    tl.store(is_padding_ptr + index, ~is_real, mask=index < num_padded)

    is_last = is_real & (index == tl.load(logits_indices_ptr + row))
    tl.store(live_idx_mapping_ptr + row, tl.where(is_live, slot, -1), mask=is_last)
    samples = is_live & (position + 1 >= prefill_len)
    tl.store(num_sampled_ptr + row, samples.to(tl.int32), mask=is_last)
    tl.store(seq_lens_ptr + row, position + 1, mask=is_last)
    tl.store(query_start_loc_ptr + row + 1, index + 1, mask=is_last)

    is_spare = (index >= tl.load(num_rows_ptr)) & (index < max_num_reqs)
    tl.store(live_idx_mapping_ptr + index, -1, mask=is_spare)
    tl.store(num_sampled_ptr + index, 0, mask=is_spare)
    tl.store(seq_lens_ptr + index, 0, mask=is_spare)
    tl.store(query_start_loc_ptr + index + 1, num_tokens, mask=is_spare)


def begin_step(
    buffers: BurstBuffers,
    slots: Columns[torch.Tensor],
    states: RequestState,
    inputs: InputBuffers,
    num_padded: int,
) -> None:
    """Park the rows that have stopped, and write the model's inputs for the rest."""
    extent = max(states.max_num_reqs, num_padded)
    _begin_step_kernel[(triton.cdiv(extent, _BLOCK_ROWS),)](
        buffers.step,
        buffers.num_rows,
        buffers.num_tokens,
        buffers.token_rows,
        buffers.logits_indices,
        buffers.idx_mapping,
        buffers.live_idx_mapping,
        buffers.num_sampled,
        slots.parking_ids,
        slots.max_len,
        slots.prefill_len,
        states.total_len.gpu,
        states.num_computed_tokens.gpu,
        states.last_sampled_tokens,
        states.all_token_ids.gpu,
        states.all_token_ids.gpu.stride(0),
        inputs.input_ids,
        inputs.positions,
        inputs.is_padding,
        inputs.seq_lens,
        inputs.query_start_loc,
        states.max_num_reqs,
        num_padded,
        NUM_PARKING_IDS=slots.parking_ids.shape[1],
        BLOCK_ROWS=_BLOCK_ROWS,
    )


@triton.jit(do_not_specialize=["num_rows"])
def _record_step_kernel(
    results_ptr,  # [MAX_STEPS, max_num_reqs, result_width]
    results_step_stride,
    results_row_stride,
    step_ptr,  # [1]
    num_sampled_ptr,  # [num_rows]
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
    is_live = tl.load(num_sampled_ptr + row, mask=in_batch, other=0) > 0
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
        buffers.num_sampled,
        sampled,
        None if logprobs is None else logprobs.selected_token_ranks,
        None if logprobs is None else logprobs.logprob_token_ids.contiguous(),
        None if logprobs is None else logprobs.logprobs.contiguous(),
        len(sampled),
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(max(width, 1)),
        BLOCK_ROWS=_BLOCK_ROWS,
    )
