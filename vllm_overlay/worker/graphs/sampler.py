"""Sampling with vLLM's kernels, in its order, and with no branch on the batch.

vLLM's `Sampler` picks kernels by reading host arrays. Here the kind picks them, and
every kernel leaves alone the rows that do not ask for it. The self-check compares the
two at start-up.
"""

import torch
from vllm.config.model import PROCESSED_LOGPROBS_MODES
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.bad_words import apply_bad_words
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.logit_bias import apply_logit_bias
from vllm.v1.worker.gpu.sample.logprob import compute_topk_scores
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.sample.penalties import apply_penalties

from vllm_overlay.plan import NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.worker.graphs.buffers import BurstBuffers
from vllm_overlay.worker.graphs.logit_rows import LogitRows
from vllm_overlay.worker.graphs.record import SampledTokens
from vllm_overlay.worker.graphs.rejection import verify
from vllm_overlay.worker.graphs.scale import scaled_copy
from vllm_overlay.worker.graphs.slots import Columns, get_processors


def copies_logits(runner: GPUModelRunner, kind: SamplerKind) -> bool:
    """Temperature alone folds into the Gumbel kernel, which saves the FP32 copy."""
    has_drafts = runner.decode_query_len > 1
    most_fused = Processing.NONE if has_drafts else Processing.TEMPERATURE
    return kind.processing > most_fused or _scores_processed(runner, kind)


def _scores_processed(runner: GPUModelRunner, kind: SamplerKind) -> bool:
    mode = runner.model_config.logprobs_mode
    return kind.num_logprobs != NO_LOGPROBS and mode in PROCESSED_LOGPROBS_MODES


def sample(
    runner: GPUModelRunner,
    slots: Columns[torch.Tensor],
    buffers: BurstBuffers,
    kind: SamplerKind,
    layout: LogitRows,
    raw_logits: torch.Tensor,  # [num_rows * decode_len, vocab_size]
) -> SampledTokens:
    mode, has_drafts = runner.model_config.logprobs_mode, buffers.decode_len > 1
    is_fused = not copies_logits(runner, kind)
    logits = raw_logits
    if not is_fused:
        logits = _processed(runner, slots, kind.processing, layout, logits)

    counts = None
    if has_drafts:
        is_masked = kind.processing >= Processing.TOP_K_TOP_P
        token_ids, counts = verify(runner, slots, buffers, layout, logits, is_masked)
    else:
        token_ids = gumbel_sample(
            logits,
            layout.slots,
            slots.temperature,
            slots.seed,
            layout.positions,
            apply_temperature=is_fused,
            is_drafting=False,
            use_fp64=runner.model_config.use_fp64_gumbel,
        ).view(-1, 1)
    if kind.num_logprobs == NO_LOGPROBS:
        return SampledTokens(token_ids, counts, None)

    if counts is not None:  # Past its count, a row holds no ids that could be scored.
        is_real = layout.local_positions.view_as(token_ids) < counts[:, None]
        token_ids = token_ids * is_real
    logprobs = compute_topk_scores(
        logits if _scores_processed(runner, kind) else raw_logits,
        kind.num_logprobs,
        token_ids.view(-1),
        logits_mode=mode in ("raw_logits", "processed_logits"),
    )
    return SampledTokens(token_ids, counts, logprobs)


def _processed(
    runner: GPUModelRunner,
    slots: Columns[torch.Tensor],
    processing: Processing,
    layout: LogitRows,
    logits: torch.Tensor,  # [num_logits, vocab_size]
) -> torch.Tensor:
    if processing == Processing.ALL:
        dense = torch.contiguous_format
        logits = logits.to(torch.float32, copy=True, memory_format=dense)
        _apply_processors(runner, slots, layout, logits)
        apply_temperature(logits, layout.slots, slots.temperature)
        apply_min_p(logits, layout.slots, slots.min_p)
    else:
        logits = scaled_copy(logits, layout.slots, slots.temperature)
    if processing < Processing.TOP_K_TOP_P:
        return logits
    if topk_topp_triton.is_supported(vocab_size := logits.shape[1]):
        # A larger batch would move the workspace from under the graph.
        max_logits = runner.max_num_reqs * runner.decode_query_len
        topk_topp_triton.reserve_workspace(logits.device, max_logits, vocab_size)
    return apply_top_k_top_p(
        logits, slots.top_k[layout.slots], slots.top_p[layout.slots]
    )


def _apply_processors(
    runner: GPUModelRunner,
    slots: Columns[torch.Tensor],
    layout: LogitRows,
    logits: torch.Tensor,  # [num_logits, vocab_size]
) -> None:
    bias, penalties, bad_words = get_processors(runner)
    apply_logit_bias(
        logits,
        layout.slots,
        layout.positions,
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
        layout.slots,
        layout.input_ids,
        layout.local_positions,
        slots.repetition_penalty,
        slots.frequency_penalty,
        slots.presence_penalty,
        penalties.prompt_bin_mask,
        penalties.output_bin_counts,
    )
    apply_bad_words(
        logits,
        layout.slots,
        bad_words.bad_word_token_ids.gpu,
        bad_words.bad_word_offsets.gpu,
        slots.num_bad_words,
        runner.req_states.all_token_ids.gpu,
        slots.prompt_len,
        runner.req_states.total_len.gpu,
        layout.input_ids,
        layout.local_positions,
        max_num_bad_words=bad_words.bad_word_offsets.gpu.shape[1] - 1,
    )
