"""Lays out the logits that a step samples from: `decode_len` of them for each row."""

from typing import NamedTuple

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.worker.gpu.input_batch import InputBuffers

from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.slots import Columns

_BLOCK_SIZE = 128


class LogitRows(NamedTuple):
    """Each is [num_rows * decode_len]. A row short of drafts repeats its last logit."""

    indices: torch.Tensor  # of the token in the forward pass
    slots: torch.Tensor
    positions: torch.Tensor
    local_positions: torch.Tensor  # 0 to decode_len - 1
    input_ids: torch.Tensor  # -1 for a draft that is missing, or only a placeholder


@triton.jit(do_not_specialize=["first_row", "num_logits"])
def _logit_rows_kernel(
    indices_ptr,  # [num_logits]
    slots_ptr,  # [num_logits]
    logit_positions_ptr,  # [num_logits]
    local_positions_ptr,  # [num_logits]
    logit_input_ids_ptr,  # [num_logits]
    idx_mapping_ptr,  # [max_num_reqs]
    last_tokens_ptr,  # [max_num_reqs]
    num_drafts_ptr,  # [max_num_reqs]
    prefill_len_ptr,  # [max_num_reqs]
    input_ids_ptr,  # [num_tokens]
    positions_ptr,  # [num_tokens]
    first_row,
    num_logits,
    DECODE_LEN: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    logit = tl.program_id(0) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = logit < num_logits
    row = tl.where(mask, first_row + logit // DECODE_LEN, 0)
    local_position = logit % DECODE_LEN
    slot = tl.load(idx_mapping_ptr + row)
    num_drafts = tl.load(num_drafts_ptr + row)
    index = tl.load(last_tokens_ptr + row) - tl.maximum(num_drafts - local_position, 0)
    position = tl.load(positions_ptr + index)
    # A step that begins in the prompt has had no drafts made for it.
    begins_in_prompt = position - local_position < tl.load(prefill_len_ptr + slot)
    is_missing = local_position > tl.where(begins_in_prompt, 0, num_drafts)
    input_id = tl.where(is_missing, -1, tl.load(input_ids_ptr + index))

    tl.store(indices_ptr + logit, index, mask=mask)
    tl.store(slots_ptr + logit, slot, mask=mask)
    tl.store(logit_positions_ptr + logit, position, mask=mask)
    tl.store(local_positions_ptr + logit, local_position, mask=mask)
    tl.store(logit_input_ids_ptr + logit, input_id, mask=mask)


def lay_out_logits(
    buffers: BurstBuffers,
    slots: Columns[torch.Tensor],
    inputs: InputBuffers,
    rows: slice,
) -> LogitRows:
    num_logits = (rows.stop - rows.start) * buffers.decode_len
    dtypes = [torch.int64] * 3 + [torch.int32] * 2
    layout = LogitRows._make(
        buffers.zeros.new_empty(num_logits, dtype=dtype) for dtype in dtypes
    )
    _logit_rows_kernel[(triton.cdiv(num_logits, _BLOCK_SIZE),)](
        *layout,
        buffers.idx_mapping,
        buffers.last_tokens,
        buffers.num_drafts,
        slots.prefill_len,
        inputs.input_ids,
        inputs.positions,
        rows.start,
        num_logits,
        DECODE_LEN=buffers.decode_len,
        BLOCK_SIZE=_BLOCK_SIZE,
    )
    return layout
