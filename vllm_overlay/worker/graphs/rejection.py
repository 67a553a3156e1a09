"""vLLM's rejection sampling, on settings at addresses that a graph can hold."""

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample

from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.logit_rows import LogitRows
from vllm_overlay.worker.graphs.slots import Columns


def verify(
    runner: GPUModelRunner,
    slots: Columns[torch.Tensor],
    buffers: BurstBuffers,
    layout: LogitRows,
    logits: torch.Tensor,  # [num_rows * decode_len, vocab_size], processed
    is_masked: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens [num_rows, decode_len], and how many of each row's are real."""
    sampler, speculator = runner.rejection_sampler, runner.speculator
    assert sampler is not None
    assert speculator is not None
    return rejection_sample(
        logits,
        speculator.draft_logits,
        layout.input_ids,
        buffers.cu_num_logits[: len(logits) // buffers.decode_len + 1],
        layout.positions,
        layout.slots[:: buffers.decode_len].contiguous(),
        layout.slots,
        layout.local_positions,
        slots.temperature,
        slots.seed,
        sampler.num_speculative_steps,
        sampler.synthetic_conditional_rates,
        use_fp64=runner.model_config.use_fp64_gumbel,
        use_block_verification=sampler.use_block_verification,
        skip_masked_vocab_blocks=is_masked,
        draft_temperature=slots.draft_temperature,
    )
