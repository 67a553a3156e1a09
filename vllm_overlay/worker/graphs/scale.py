"""The FP32 copy of the logits, with the temperature applied on the way."""

import torch
from vllm.triton_utils import tl, triton

_BLOCK_SIZE = 8192


@triton.jit
def _scaled_copy_kernel(
    scaled_ptr,  # [num_logits, vocab_size]
    logits_ptr,  # [num_logits, vocab_size]
    logits_stride,
    slots_ptr,  # [num_logits]
    temperature_ptr,  # [max_num_reqs]
    vocab_size,
    BLOCK_SIZE: tl.constexpr,
):
    logit = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = token < vocab_size
    values = tl.load(logits_ptr + logit * logits_stride + token, mask).to(tl.float32)
    temperature = tl.load(temperature_ptr + tl.load(slots_ptr + logit))
    # A GPU's division is not exact, so this skips the same rows as vLLM's kernel.
    if temperature != 0.0 and temperature != 1.0:
        values = values / temperature
    tl.store(scaled_ptr + logit * vocab_size + token, values, mask)


def scaled_copy(
    logits: torch.Tensor,  # [num_logits, vocab_size]
    slots: torch.Tensor,  # [num_logits]
    temperature: torch.Tensor,  # [max_num_reqs]
) -> torch.Tensor:
    num_logits, vocab_size = logits.shape
    scaled = logits.new_empty(logits.shape, dtype=torch.float32)
    _scaled_copy_kernel[(num_logits, triton.cdiv(vocab_size, _BLOCK_SIZE))](
        scaled,
        logits,
        logits.stride(0),
        slots,
        temperature,
        vocab_size,
        BLOCK_SIZE=min(_BLOCK_SIZE, triton.next_power_of_2(vocab_size)),
    )
    return scaled
