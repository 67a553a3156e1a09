"""The kernel that lets a step feed itself."""

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.input_batch import InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.slots import Columns, is_parking_id

_BLOCK_SIZE = 128


@triton.jit(do_not_specialize=["num_padded"])
def _begin_step_kernel(
    step_ptr,  # [1]
    num_rows_ptr,  # [1]
    num_tokens_ptr,  # [1]
    token_rows_ptr,  # [num_tokens]
    last_tokens_ptr,  # [max_num_reqs]
    steps_left_ptr,  # [max_num_reqs]
    idx_mapping_ptr,  # [max_num_reqs]
    live_idx_mapping_ptr,  # [max_num_reqs]
    num_sampled_ptr,  # [max_num_reqs]
    num_rejected_ptr,  # [max_num_reqs]
    parking_ids_ptr,  # [max_num_reqs, NUM_PARKING_IDS]
    max_len_ptr,  # [max_num_reqs]
    prefill_len_ptr,  # [max_num_reqs]
    total_len_ptr,  # [max_num_reqs]
    num_computed_tokens_ptr,  # [max_num_reqs]
    last_sampled_tokens_ptr,  # [max_num_reqs]
    draft_tokens_ptr,  # [max_num_reqs, NUM_DRAFTS]
    next_prefill_tokens_ptr,  # [max_num_reqs]
    all_token_ids_ptr,  # [max_num_reqs, max_model_len]
    all_token_ids_stride,
    input_ids_ptr,  # [num_padded]
    positions_ptr,  # [num_padded]
    is_padding_ptr,  # [num_padded]
    seq_lens_ptr,  # [max_num_reqs]
    query_start_loc_ptr,  # [max_num_reqs + 1]
    max_num_reqs,
    num_padded,
    NUM_DRAFTS: tl.constexpr,
    NUM_PARKING_IDS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    if tl.program_id(0) == 0:
        tl.store(step_ptr, tl.load(step_ptr) + 1)
        tl.store(query_start_loc_ptr, 0)

    # A lane serves the token at its index, and the padding row at its index.
    index = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    num_tokens = tl.load(num_tokens_ptr)
    is_real = index < num_tokens
    row = tl.load(token_rows_ptr + index, mask=is_real, other=0)
    slot = tl.load(idx_mapping_ptr + row)
    offset = index - 1 - tl.load(last_tokens_ptr + row - 1, mask=row > 0, other=-1)
    is_last = is_real & (index == tl.load(last_tokens_ptr + row))
    num_computed = tl.load(num_computed_tokens_ptr + slot)
    prefill_len = tl.load(prefill_len_ptr + slot)
    is_prompt = num_computed < prefill_len

    # A parked row samples nothing, so what parked it holds in every later step.
    token = tl.load(last_sampled_tokens_ptr + slot)
    has_stopped = is_parking_id(parking_ids_ptr, slot, token, NUM_PARKING_IDS)
    has_room = tl.load(total_len_ptr + slot) < tl.load(max_len_ptr + slot)
    has_steps = tl.load(steps_left_ptr + row) > 0
    is_live = is_prompt | (has_room & has_steps & ~has_stopped)

    # A parked row attends to its first tokens: that is cheap, and its logits finite.
    position = tl.where(is_live, num_computed, 0) + offset
    in_prompt = is_real & is_prompt & (position < prefill_len)
    prompt_ptr = all_token_ids_ptr + slot * all_token_ids_stride + position
    token = tl.where(in_prompt, tl.load(prompt_ptr, mask=in_prompt), token)
    if NUM_DRAFTS > 0:
        is_draft = is_real & is_live & ~is_prompt & (offset > 0)
        draft_ptr = draft_tokens_ptr + slot * NUM_DRAFTS + offset - 1
        token = tl.where(is_draft, tl.load(draft_ptr, mask=is_draft), token)
        # EAGLE reads one token ahead of the target.
        goes_on = is_last & is_prompt & (position + 1 < prefill_len)
        next_token = tl.load(prompt_ptr + 1, mask=goes_on)
        tl.store(next_prefill_tokens_ptr + slot, next_token, mask=goes_on)
    tl.store(input_ids_ptr + index, token, mask=is_real)
    tl.store(positions_ptr + index, position, mask=is_real)
    tl.store(is_padding_ptr + index, ~is_real, mask=index < num_padded)

    tl.store(live_idx_mapping_ptr + row, tl.where(is_live, slot, -1), mask=is_last)
    samples = is_live & (position + 1 >= prefill_len)
    tl.store(num_sampled_ptr + row, samples.to(tl.int32), mask=is_last)
    tl.store(seq_lens_ptr + row, position + 1, mask=is_last)
    tl.store(query_start_loc_ptr + row + 1, index + 1, mask=is_last)

    is_spare = (index >= tl.load(num_rows_ptr)) & (index < max_num_reqs)
    tl.store(live_idx_mapping_ptr + index, -1, mask=is_spare)
    tl.store(num_sampled_ptr + index, 0, mask=is_spare)
    tl.store(num_rejected_ptr + index, 0, mask=is_spare)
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
    num_drafts = buffers.decode_len - 1
    _begin_step_kernel[(triton.cdiv(extent, _BLOCK_SIZE),)](
        buffers.step,
        buffers.num_rows,
        buffers.num_tokens,
        buffers.token_rows,
        buffers.last_tokens,
        buffers.steps_left,
        buffers.idx_mapping,
        buffers.live_idx_mapping,
        buffers.num_sampled,
        buffers.num_rejected,
        slots.parking_ids,
        slots.max_len,
        slots.prefill_len,
        states.total_len.gpu,
        states.num_computed_tokens.gpu,
        states.last_sampled_tokens,
        states.draft_tokens if num_drafts else None,
        states.next_prefill_tokens,
        states.all_token_ids.gpu,
        states.all_token_ids.gpu.stride(0),
        inputs.input_ids,
        inputs.positions,
        inputs.is_padding,
        inputs.seq_lens,
        inputs.query_start_loc,
        states.max_num_reqs,
        num_padded,
        NUM_DRAFTS=num_drafts,
        NUM_PARKING_IDS=slots.parking_ids.shape[1],
        BLOCK_SIZE=_BLOCK_SIZE,
    )
