"""Decides which configurations and requests take the fast path.

Each function answers with a reason for vLLM's own path. What shows only once the model
is loaded is decided in `worker/eligibility.py`.
"""

from typing import TYPE_CHECKING

import msgspec
from vllm import envs
from vllm.sampling_params import SamplingParams

from vllm_overlay.plan import NO_LOGPROBS, Processing, SamplerKind
from vllm_overlay.reasons import Reason, first_unmet, unmet

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

SamplerOrReason = SamplerKind | Reason

_DRAFTERS = (
    "ngram",
    "ngram_gpu",
    "draft_model",
    "eagle",
    "eagle3",
    "mtp",
    "dflash",
    "dspark",
)
_CPU_SPEC = "CPUOffloadingSpec"
_EXECUTORS = ("uni", "mp", "ray", "external_launcher")
_WORKERS = (
    "auto",
    "vllm.v1.worker.gpu_worker.Worker",
    "vllm_overlay.host.worker.HostWorker",
)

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


def each_rank_schedules(config: "VllmConfig") -> bool:
    return config.parallel_config.distributed_executor_backend == "external_launcher"


def _has_no_connector_but_cpu_offloading(config: "VllmConfig") -> bool:
    """That one saves only settled tokens, and has no hook in the forward pass."""
    transfer, cache = config.kv_transfer_config, config.cache_config
    if config.ec_transfer_config is not None:
        return False
    if cache.kv_offloading_size is not None:  # vLLM has yet to name its connector.
        is_offloading = cache.kv_offloading_backend == "native"
        is_offloading &= not envs.VLLM_USE_SIMPLE_KV_OFFLOAD
    elif transfer is None:
        return True
    else:
        is_offloading = transfer.kv_connector == "OffloadingConnector"
    if transfer is not None and (
        transfer.kv_connector_module_path
        or transfer.enable_kv_checksum
        or transfer.get_from_extra_config("spec_name", _CPU_SPEC) != _CPU_SPEC
    ):
        return False
    # A recurrent state is saved at the end of a step, which a burst would run past.
    model = config.model_config
    return is_offloading and not (model.is_hybrid or model.is_attention_free)


def why_config_keeps_vllms_graphs(config: "VllmConfig") -> Reason | None:
    return next(iter(_reasons_against_graphs(config)), None)


def why_config_is_stock(config: "VllmConfig") -> Reason | None:
    return next(iter(reasons_against_bursts(config)), None)


def _reasons_against_graphs(config: "VllmConfig") -> list[Reason]:
    """This is also asked while the config is built, before its graph settings are."""
    from vllm.platforms import current_platform

    model, parallel = config.model_config, config.parallel_config
    speculation = config.speculative_config
    return unmet(
        platform=current_platform.is_cuda()
        or current_platform.get_device_name() == "host",
        not_generative=model.runner_type == "generate"
        and not (model.is_diffusion or config.is_mm_encoder_only),
        model_type=config.engram_config is None,
        speculation=speculation is None or speculation.method in _DRAFTERS,
        adaptive_verification=not (
            speculation and speculation.enable_adaptive_verification
        ),
        lora=not (
            config.lora_config and config.lora_config.enable_tower_connector_lora
        ),
        connector=_has_no_connector_but_cpu_offloading(config),
        pipeline_parallel=parallel.pipeline_parallel_size == 1,
        data_parallel=parallel.data_parallel_size == 1
        or not (model.is_moe or each_rank_schedules(config)),
        context_parallel=parallel.decode_context_parallel_size == 1
        and parallel.prefill_context_parallel_size == 1,
        micro_batching=not parallel.use_ubatching
        or parallel.dbo_schedule == "all-reduce-overlap",
        eplb=not parallel.enable_eplb,
        custom_worker=parallel.worker_cls in _WORKERS,
        weight_prefetch=config.offload_config.prefetch.offload_group_size == 0,
    )


def reasons_against_bursts(config: "VllmConfig") -> list[Reason]:
    model, parallel = config.model_config, config.parallel_config
    observability, speculation = config.observability_config, config.speculative_config
    return _reasons_against_graphs(config) + unmet(
        speculation=speculation is None
        or not (
            speculation.enforce_eager
            or speculation.fly_window_size
            or speculation.prefill_context_kv_only
            or config.num_scheduled_spec_tokens != config.num_speculative_tokens
        ),
        dynamic_drafts=not (
            speculation and speculation.uses_dynamic_speculative_decoding()
        ),
        executor=parallel.distributed_executor_backend in _EXECUTORS
        and not parallel.enable_fault_tolerance,
        custom_scheduler=config.scheduler_config.scheduler_cls is None,
        sync_scheduling=config.max_concurrent_batches > 1,
        no_full_graphs=config.compilation_config.cudagraph_mode.has_full_cudagraphs(),
        per_step_output=not (
            config.aux_output_config.enabled
            or model.return_sampling_mask
            or envs.VLLM_COMPUTE_NANS_IN_LOGITS
            or observability.cudagraph_metrics
            or observability.enable_mfu_metrics
            or observability.enable_logging_iteration_details
        ),
    )


def can_hand_over(request: "Request") -> bool:
    """Whether the workers can match its grammar, and so fill its masks in a burst."""
    structured = request.structured_output_request
    return (
        structured is not None
        and structured.backend == "xgrammar"
        and not request.resumable  # Its grammar can change.
    )


def has_media(request: "Request") -> bool:
    """Whether its prompt needs more than token ids, and so is vLLM's to compute."""
    return bool(request.mm_features) or request.prompt_embeds is not None


def least_sampler(request: "Request") -> SamplerOrReason:
    """The cheapest kind of sampling that serves a request, or why none does."""
    params = request.sampling_params
    assert params is not None
    if reason := first_unmet(
        structured_output=not request.use_structured_output or can_hand_over(request),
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
