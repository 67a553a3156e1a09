"""Sampling with vLLM's kernels, in its order, and with no branch on the batch.

vLLM's `Sampler` picks kernels by reading host arrays. Here the kind picks them, and
every kernel leaves alone the rows that do not ask for it. The self-check compares the
two at start-up.
"""

import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.bad_words import apply_bad_words
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.logit_bias import apply_logit_bias
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.penalties import apply_penalties

from vllm_overlay.step.buffers import BurstBuffers
from vllm_overlay.step.kinds import NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.step.slots import Columns, get_processors


def sample(
    runner: GPUModelRunner,
    slots: Columns[torch.Tensor],
    buffers: BurstBuffers,
    kind: SamplerKind,
    raw_logits: torch.Tensor,  # [num_rows, vocab_size]
) -> tuple[torch.Tensor, LogprobsTensors | None]:
    num_rows, vocab_size = raw_logits.shape
    idx_mapping = buffers.idx_mapping[:num_rows]
    positions = runner.input_buffers.positions[buffers.logits_indices[:num_rows]]
    mode = runner.model_config.logprobs_mode
    wants_logprobs = kind.num_logprobs != NO_LOGPROBS
    scores_processed = wants_logprobs and mode in PROCESSED_LOGPROBS_MODES

    # Temperature alone folds into the sampling kernel, which saves the FP32 copy.
    is_fused = kind.processing == Processing.TEMPERATURE and not scores_processed
    logits = raw_logits
    if not is_fused:
        logits = logits.to(
            torch.float32, copy=True, memory_format=torch.contiguous_format
        )
        if kind.processing == Processing.ALL:
            _apply_processors(runner, slots, buffers, logits, positions)
        apply_temperature(logits, idx_mapping, slots.temperature)
    if kind.processing == Processing.ALL:
        apply_min_p(logits, idx_mapping, slots.min_p)
    if kind.processing >= Processing.TOP_K_TOP_P:
        if topk_topp_triton.is_supported(vocab_size):
            # A larger batch would move the workspace from under the graph.
            topk_topp_triton.reserve_workspace(
                logits.device, runner.max_num_reqs, vocab_size
            )
        logits = apply_top_k_top_p(
            logits, slots.top_k[idx_mapping], slots.top_p[idx_mapping]
        )

    sampled = gumbel_sample(
        logits,
        idx_mapping,
        slots.temperature,
        slots.seed,
        positions,
        apply_temperature=is_fused,
        is_drafting=False,
        use_fp64=runner.model_config.use_fp64_gumbel,
    )
    if not wants_logprobs:
        return sampled, None
    return sampled, compute_topk_scores(
        logits if scores_processed else raw_logits,
        kind.num_logprobs,
        sampled,
        logits_mode=mode in ("raw_logits", "processed_logits"),
    )


def _apply_processors(
    runner: GPUModelRunner,
    slots: Columns[torch.Tensor],
    buffers: BurstBuffers,
    logits: torch.Tensor,  # [num_rows, vocab_size]
    positions: torch.Tensor,  # [num_rows]
) -> None:
    bias, penalties, bad_words = get_processors(runner)
    idx_mapping = buffers.idx_mapping[: len(logits)]
    # The kernels read input ids only at draft positions, and there are none.
    input_ids, draft_positions = runner.input_buffers.input_ids, buffers.zeros
    apply_logit_bias(
        logits,
        idx_mapping,
        positions,
        slots.num_allowed_token_ids,
        bias.allowed_token_ids.gpu,
        slots.num_logit_bias,
        bias.logit_bias_token_ids.gpu,
        bias.logit_bias.gpu,
        slots.min_len,
        slots.num_stop_token_ids,
        slots.restore_when_all_masked,
        bias.stop_token_ids.gpu,
    )
    apply_penalties(
        logits,
        idx_mapping,
        input_ids,
        draft_positions,
        slots.repetition_penalty,
        slots.frequency_penalty,
        slots.presence_penalty,
        penalties.prompt_bin_mask,
        penalties.output_bin_counts,
    )
    apply_bad_words(
        logits,
        idx_mapping,
        bad_words.bad_word_token_ids.gpu,
        bad_words.bad_word_offsets.gpu,
        slots.num_bad_words,
        runner.req_states.all_token_ids.gpu,
        slots.prompt_len,
        runner.req_states.total_len.gpu,
        input_ids,
        draft_positions,
        max_num_bad_words=bad_words.bad_word_offsets.gpu.shape[1] - 1,
    )
