"""Decides what takes the fast path.

Each function answers with a reason for vLLM's own path. Reasons label the metrics, and
docs/support.md explains every one.
"""

from collections.abc import Iterable, Set
from typing import TYPE_CHECKING

import msgspec
from vllm import envs
from vllm.sampling_params import SamplingParams

from vllm_overlay.grammar.handover import can_hand_over
from vllm_overlay.step.kinds import (
    NO_LOGPROBS,
    Capabilities,
    Processing,
    SamplerKind,
    Sampling,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

Needs = SamplerKind | str  # the least sampler that serves a request, or why none does

_DRAFTERS = ("ngram", "ngram_gpu", "draft_model", "eagle", "eagle3", "mtp")
# The same methods name other speculators for some models.
_SPECULATORS = (
    "NgramGPUSpeculator",
    "StandaloneARSpeculator",
    "EagleSpeculator",
    "MTPSpeculator",
)
_WORKERS = (
    "auto",
    "vllm.v1.worker.gpu_worker.Worker",
    "vllm_overlay.host.worker.HostWorker",
)
# Their metadata is built from device state alone, so a graph can rebuild it.
_ATTENTION_BUILDERS = (
    "FlashAttentionMetadataBuilder",
    "TritonAttentionMetadataBuilder",
)
# They allocate by length alone, so slots for later steps can be reserved.
_KV_MANAGERS = ("FullAttentionManager", "SlidingWindowManager")

# Any other sampling parameter must be at its default.
_KNOWN_PARAMETERS = {
    # Served by the sampling graphs
    *("temperature", "seed", "top_k", "top_p", "min_p", "logprobs"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "allowed_token_ids", "min_tokens", "_all_stop_token_ids"),
    *("bad_words", "_bad_words_token_ids", "structured_outputs"),
    # Stops
    *("max_tokens", "ignore_eos", "_eos_token_id", "repetition_detection"),
    *("stop_token_ids", "_stop_token_ids_set"),
    # Over by the end of the prompt
    *("prompt_logprobs", "prompt_logprob_token_ids", "prompt_logprob_start"),
    "skip_reading_prefix_cache",
    # The front end's business
    *("n", "stop", "include_stop_str_in_output", "output_text_buffer_length"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens"),
    *("output_kind", "stream_interval", "flat_logprobs", "_detokenize_logprobs"),
    "skip_clone",
    # Read only by features that `why_config_is_stock` rules out
    *("extra_args", "watermarking", "_watermarking_skipped"),
    "routed_experts_prompt_start",
}
_OTHER_PARAMETERS = [
    (field.name, field.default)
    for field in msgspec.structs.fields(SamplingParams)
    if field.name not in _KNOWN_PARAMETERS
]


def _first_unmet(**conditions: object) -> str | None:
    return next((reason for reason, is_met in conditions.items() if not is_met), None)


def why_config_keeps_vllms_graphs(config: "VllmConfig") -> str | None:
    """This is also asked while the config is built, before its graph settings are."""
    from vllm.platforms import current_platform

    model, parallel = config.model_config, config.parallel_config
    speculation = config.speculative_config
    return _first_unmet(
        platform=current_platform.is_cuda()
        or current_platform.get_device_name() == "host",
        not_generative=model.runner_type == "generate"
        and not (model.is_diffusion or config.is_mm_encoder_only),
        model_type=config.engram_config is None,
        speculation=speculation is None or speculation.method in _DRAFTERS,
        adaptive_verification=not (
            speculation and speculation.enable_adaptive_verification
        ),
        lora=config.lora_config is None,
        connector=config.kv_transfer_config is None
        and config.ec_transfer_config is None,
        pipeline_parallel=parallel.pipeline_parallel_size == 1,
        data_parallel=parallel.data_parallel_size == 1 or not model.is_moe,
        context_parallel=parallel.decode_context_parallel_size == 1
        and parallel.prefill_context_parallel_size == 1,
        micro_batching=not parallel.use_ubatching
        or parallel.dbo_schedule == "all-reduce-overlap",
        eplb=not parallel.enable_eplb,
        custom_worker=parallel.worker_cls in _WORKERS,
        weight_prefetch=config.offload_config.prefetch.offload_group_size == 0,
    )


def why_config_is_stock(config: "VllmConfig") -> str | None:
    model, parallel = config.model_config, config.parallel_config
    observability, speculation = config.observability_config, config.speculative_config
    return why_config_keeps_vllms_graphs(config) or _first_unmet(
        speculation=speculation is None
        or not (
            speculation.enforce_eager
            or speculation.parallel_drafting
            or speculation.fly_window_size
            or speculation.prefill_context_kv_only
            or config.num_scheduled_spec_tokens != config.num_speculative_tokens
        ),
        dynamic_drafts=not (
            speculation and speculation.uses_dynamic_speculative_decoding()
        ),
        # Under an external launcher each rank schedules, by a clock of its own.
        executor=parallel.distributed_executor_backend in ("uni", "mp")
        and not parallel.enable_fault_tolerance,
        custom_scheduler=config.scheduler_config.scheduler_cls is None,
        sync_scheduling=config.max_concurrent_batches > 1,
        no_full_graphs=config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        rust_frontend=envs.VLLM_USE_RUST_FRONTEND is False,
        per_step_output=not (
            config.aux_output_config.enabled
            or model.return_sampling_mask
            or envs.VLLM_COMPUTE_NANS_IN_LOGITS
            or observability.cudagraph_metrics
            or observability.enable_mfu_metrics
            or observability.enable_logging_iteration_details
        ),
    )


def _why_attention_is_stock(runner: "GPUModelRunner") -> str | None:
    from vllm.v1.worker.gpu.model_states.default import DefaultModelState

    state, speculator = runner.model_state, runner.speculator
    attention = [group for groups in runner.attn_groups for group in groups]
    return _first_unmet(
        model_type=type(state) is DefaultModelState
        and not (state.supports_mm_inputs and state.encoder_runner.is_realtime),
        speculation=speculator is None or type(speculator).__name__ in _SPECULATORS,
        attention_backend=all(
            type(group.get_metadata_builder(0)).__name__ in _ATTENTION_BUILDERS
            for group in attention
        ),
        kv_cache_type=not runner.cache_config.kv_sharing_fast_prefill
        and all(
            group.manager_cls.__name__ in _KV_MANAGERS
            for group in runner.kv_cache_config.kv_cache_groups
        ),
    )


def why_model_keeps_vllms_graphs(runner: "GPUModelRunner") -> str | None:
    model = runner.model_config
    return _why_attention_is_stock(runner) or _first_unmet(
        # Their attention masks depend on what each prompt holds.
        model_type=not model.is_mm_prefix_lm and model.rswa_window is None,
    )


def why_model_is_stock(runner: "GPUModelRunner") -> str | None:
    """The part of the configuration that shows only once the model is loaded."""
    from vllm.v1.worker.gpu.sample.sampler import Sampler

    sampler = runner.sampler
    return _why_attention_is_stock(runner) or _first_unmet(
        # vLLM's own processors are logit bias, penalties and bad words.
        custom_sampler=type(sampler) is Sampler and len(sampler.logits_processors) == 3,
        sharded_sampling=runner.batch_sharder is None,
        speculation=not (runner.speculator and runner.speculator.supports_mm_inputs),
    )


def needs_of(request: "Request") -> Needs:
    params = request.sampling_params
    assert params is not None
    if reason := _first_unmet(
        structured_output=not request.use_structured_output or can_hand_over(request),
        multimodal=not request.mm_features and request.prompt_embeds is None,
        streaming_input=not request.resumable,
        sampling_parameter=all(
            getattr(params, name) == default for name, default in _OTHER_PARAMETERS
        ),
        many_logprobs=params.logprobs != -1,
    ):
        return reason
    if (
        params.min_p
        or params.presence_penalty
        or params.frequency_penalty
        or params.repetition_penalty != 1
        or params.logit_bias
        or params.allowed_token_ids
        or params.bad_words_token_ids
        or params.min_tokens
    ):
        processing = Processing.ALL
    elif params.top_k > 0 or params.top_p != 1:
        processing = Processing.TOP_K_TOP_P
    elif params.temperature not in (0, 1):
        processing = Processing.TEMPERATURE
    else:
        processing = Processing.NONE
    return SamplerKind(
        processing, NO_LOGPROBS if params.logprobs is None else params.logprobs
    )


def choose_sampler(
    needs: Set[Needs], num_rows: int, capabilities: Capabilities
) -> Sampling | str:
    """The sampling graph for a batch, or why there is none."""
    if capabilities.why_none:
        return capabilities.why_none
    kinds = [need for need in needs if not isinstance(need, str)]
    if len(kinds) < len(needs):
        return min(need for need in needs if isinstance(need, str))
    if num_rows > capabilities.max_rows:
        return "batch_size"
    wanted = SamplerKind(
        max(kind.processing for kind in kinds), max(kind.num_logprobs for kind in kinds)
    )
    for kind in capabilities.kinds:
        if kind.covers(wanted):
            return Sampling(kind, wanted.num_logprobs)
    failed = any(kind.covers(wanted) for kind in capabilities.failed)
    return "self_check" if failed else "many_logprobs"


def why_prompts_are_stock(
    prompts: Iterable["Request"], num_tokens: int, capabilities: Capabilities
) -> str | None:
    """What a step with these prompts in it needs, beyond a sampler."""
    params = (request.sampling_params for request in prompts)
    return capabilities.why_none or _first_unmet(
        prompt_logprobs=all(
            p and p.prompt_logprobs is None and p.prompt_logprob_token_ids is None
            for p in params
        ),
        no_ragged_graphs=capabilities.max_tokens,
        num_tokens=num_tokens <= capabilities.max_tokens,
    )
