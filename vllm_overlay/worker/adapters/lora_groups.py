"""Groups a batch's tokens by their LoRA, as vLLM's LoRA kernels read them.

vLLM does this with `torch.unique`, which waits for the device and cannot be captured.
"""

import torch
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.triton_utils import tl, triton

_MAX_TILE = 8192


@triton.jit
def _load_indices(
    item, in_range, lora_indices_ptr, slots_ptr, rows_ptr, is_padding_ptr
):
    """Each item's LoRA index. It is -1 for the base model, and -2 for padding."""
    is_real, row = in_range, item
    if rows_ptr is not None:
        is_real &= tl.load(is_padding_ptr + item, mask=in_range, other=1) == 0
        row = tl.load(rows_ptr + item, mask=is_real, other=0)
    slot = tl.load(slots_ptr + row, mask=is_real, other=0)
    return tl.load(lora_indices_ptr + slot, mask=is_real, other=-2)


@triton.jit(do_not_specialize=["num_items"])
def _group_kernel(
    lora_indices_ptr,  # [max_num_reqs] request slot -> LoRA index
    slots_ptr,  # [num_rows] row -> request slot
    rows_ptr,  # [num_items] item -> row, or None if each item is a row
    is_padding_ptr,  # [num_items], or None likewise
    mapping_ptr,  # [num_items] item -> LoRA index
    long_mapping_ptr,  # The same in 64 bits, or None.
    embedding_mapping_ptr,  # The same with 0 for the base model, or None.
    sorted_items_ptr,  # [num_items]
    group_indices_ptr,  # [num_groups]
    group_sizes_ptr,  # [num_groups]
    group_starts_ptr,  # [num_groups + 1]
    num_items,
    PADDED_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    # A program serves one LoRA index.
    program = tl.program_id(0)
    own = program - 1
    candidates = tl.arange(0, PADDED_GROUPS) - 1
    sizes = tl.zeros([PADDED_GROUPS], tl.int32)
    for first in range(0, num_items, BLOCK_SIZE):
        item = first + tl.arange(0, BLOCK_SIZE)
        index = _load_indices(
            item,
            item < num_items,
            lora_indices_ptr,
            slots_ptr,
            rows_ptr,
            is_padding_ptr,
        )
        sizes += tl.sum((candidates[:, None] == index[None, :]).to(tl.int32), axis=1)

    # The groups that have items come first, since a kernel's grid may end after them.
    size = tl.sum(tl.where(candidates == own, sizes, 0))
    end = tl.sum(tl.where(candidates < own, sizes, 0))
    group = tl.sum(((candidates < own) & (sizes > 0)).to(tl.int32))
    tl.store(group_indices_ptr + group, own, mask=size > 0)
    tl.store(group_sizes_ptr + group, size, mask=size > 0)
    tl.store(group_starts_ptr + group + 1, end + size, mask=size > 0)
    is_spare = program >= tl.sum((sizes > 0).to(tl.int32))
    tl.store(group_indices_ptr + program, -1, mask=is_spare)
    tl.store(group_sizes_ptr + program, 0, mask=is_spare)
    tl.store(group_starts_ptr + program + 1, 0, mask=is_spare)

    for first in range(0, num_items, BLOCK_SIZE):
        item = first + tl.arange(0, BLOCK_SIZE)
        index = _load_indices(
            item,
            item < num_items,
            lora_indices_ptr,
            slots_ptr,
            rows_ptr,
            is_padding_ptr,
        )
        is_own = (index == own).to(tl.int32)
        place = end + tl.cumsum(is_own, axis=0) - 1
        tl.store(sorted_items_ptr + place, item, mask=index == own)
        end += tl.sum(is_own)
        index = tl.maximum(index, -1)
        writes = (index == own) & (item < num_items)
        tl.store(mapping_ptr + item, index, mask=writes)
        if long_mapping_ptr is not None:
            tl.store(long_mapping_ptr + item, index, mask=writes)
            tl.store(embedding_mapping_ptr + item, tl.maximum(index, 0), mask=writes)


def write_groups(
    meta: LoRAKernelMeta,
    lora_indices: torch.Tensor,
    slots: torch.Tensor,
    rows: torch.Tensor | None = None,
    is_padding: torch.Tensor | None = None,
    long_mapping: torch.Tensor | None = None,
    embedding_mapping: torch.Tensor | None = None,
) -> None:
    """The kernel's parameters say what each tensor holds."""
    num_groups = len(meta.active_lora_ids)
    # Any LoRA kernel that is captured after this one must serve every batch.
    meta.no_lora_flag_cpu.fill_(False)
    meta.num_active_loras_cpu.fill_(num_groups)
    padded_groups = triton.next_power_of_2(num_groups)
    _group_kernel[(num_groups,)](
        lora_indices,
        slots,
        rows,
        is_padding,
        meta.token_lora_mapping,
        long_mapping,
        embedding_mapping,
        meta.token_indices_sorted_by_lora_ids,
        meta.active_lora_ids,
        meta.num_tokens_per_lora,
        meta.lora_token_start_loc,
        len(slots if rows is None else rows),
        PADDED_GROUPS=padded_groups,
        BLOCK_SIZE=min(max(_MAX_TILE // padded_groups, 16), 512),
    )
