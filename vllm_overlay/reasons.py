"""Why a step runs on vLLM's own path.

The log, the metrics' labels and the tables in docs/support.md all come from here.
`python -m vllm_overlay.reasons` prints those tables.
"""

import enum


class Scope(enum.Enum):
    """What a reason turns off."""

    FORWARD = "One step's FULL graph"
    STEP = "One step of each turn"
    BURSTS = "Bursts, but not ragged graphs"
    SERVER = "Bursts and ragged graphs"


class Reason(enum.StrEnum):
    """Its value is its label in the metrics."""

    def __new__(cls, label: str, *description: object) -> "Reason":
        member = str.__new__(cls, label)
        member._value_ = label
        return member

    def __init__(
        self, label: str, scope: Scope, meaning: str, remedy: str = ""
    ) -> None:
        self.scope = scope
        self.meaning = meaning
        self.remedy = remedy

    def explain(self) -> str:
        advice = f" What you can do: {self.remedy}" if self.remedy else ""
        return f"{self}. {self.meaning}{advice}"

    NUM_TOKENS = (
        "num_tokens",
        Scope.FORWARD,
        "More tokens than the largest ragged graph.",
        "Raise `max_prefill_cudagraph_capture_tokens` in `--compilation-config`, if the"
        " GPU idles.",
    )
    NO_RAGGED_GRAPHS = (
        "no_ragged_graphs",
        Scope.FORWARD,
        "The step is not a plain decode, and the backend, model or mode has no ragged "
        "graphs. Hybrids, MLA and some vision models have none.",
        "Leave `cudagraph_mode` unset. If the backend is the cause, use "
        "`--attention-backend FLASH_ATTN` or `TRITON_ATTN`.",
    )
    BATCH_SIZE = (
        "batch_size",
        Scope.FORWARD,
        "More requests than the largest decode graph. A ragged graph may still run the "
        "forward pass.",
        "Raise `max_decode_cudagraph_capture_requests` in `--compilation-config`.",
    )
    NO_FULL_GRAPHS = (
        "no_full_graphs",
        Scope.FORWARD,
        "There are no FULL graphs.",
        "Drop `--enforce-eager`, or change `cudagraph_mode`.",
    )
    PROMPT_LOGPROBS = (
        "prompt_logprobs",
        Scope.STEP,
        "The step computes a prompt whose logprobs are wanted. A burst may follow it.",
    )
    STRUCTURED_OUTPUT = (
        "structured_output",
        Scope.STEP,
        "A request's grammar uses another backend than xgrammar.",
        "Leave out what xgrammar lacks, such as `multipleOf`.",
    )
    MULTIMODAL = (
        "multimodal",
        Scope.STEP,
        "The step computes a prompt with images, audio, video or embeddings. A burst "
        "may follow it.",
    )
    STREAMING_INPUT = (
        "streaming_input",
        Scope.STEP,
        "A request is a resumable session.",
    )
    MANY_LOGPROBS = (
        "many_logprobs",
        Scope.STEP,
        "A request wants more than 20 logprobs.",
        "Ask for fewer.",
    )
    SAMPLING_PARAMETER = (
        "sampling_parameter",
        Scope.STEP,
        "A request sets `logprob_token_ids`, `thinking_token_budget` or "
        "`trace_decode_token_ids`.",
    )
    PLATFORM = (
        "platform",
        Scope.SERVER,
        "The device is not an NVIDIA GPU.",
    )
    NOT_GENERATIVE = (
        "not_generative",
        Scope.SERVER,
        "A pooling, diffusion or encoder-only deployment.",
    )
    MODEL_TYPE = (
        "model_type",
        Scope.SERVER,
        "The model keeps state that no adapter serves: KDA and other recurrent "
        "layers, encoder-decoders, realtime and engram models.",
    )
    ATTENTION_BACKEND = (
        "attention_backend",
        Scope.SERVER,
        "The backend plans on the host, as FlashInfer's native decode does, or has no "
        "adapter.",
        "`--attention-backend FLASH_ATTN` or `TRITON_ATTN`, or for MLA `TRITON_MLA`",
    )
    KV_CACHE_TYPE = (
        "kv_cache_type",
        Scope.SERVER,
        "KV is neither full, sliding-window nor a recurrent state, KV-sharing fast "
        "prefill is on, or the state has ReplaySSM's or FlashInfer's kernels.",
        "Drop `--kv-sharing-fast-prefill`, `--use-replayssm` or `--mamba-backend`.",
    )
    SYNC_SCHEDULING = (
        "sync_scheduling",
        Scope.BURSTS,
        "Async scheduling is off.",
        "Drop `--no-async-scheduling`.",
    )
    SPECULATION = (
        "speculation",
        Scope.SERVER,
        "Another method, or a model's own kind of drafter. Also, with ragged graphs: "
        "an eager drafter, or FLy acceptance.",
        "Use `ngram`, `draft_model`, `eagle`, `eagle3`, `mtp`, `dflash` or `dspark`.",
    )
    DYNAMIC_DRAFTS = (
        "dynamic_drafts",
        Scope.BURSTS,
        "The number of drafts depends on the batch size.",
        "Drop `num_speculative_tokens_per_batch_size`.",
    )
    ADAPTIVE_VERIFICATION = (
        "adaptive_verification",
        Scope.SERVER,
        "Adaptive verification.",
        "Drop `enable_adaptive_verification` from `--speculative-config`.",
    )
    LORA = (
        "lora",
        Scope.SERVER,
        "LoRA is enabled in a multimodal model's encoder.",
        "Drop `--enable-tower-connector-lora`.",
    )
    CONNECTOR = (
        "connector",
        Scope.SERVER,
        "A connector other than vLLM's own CPU offloading, or that one with checksums "
        "or a hybrid model.",
        "Offload with `--kv-offloading-size` and its `native` backend.",
    )
    PIPELINE_PARALLEL = (
        "pipeline_parallel",
        Scope.SERVER,
        "Pipeline parallelism.",
        "Use `--tensor-parallel-size` in place of `--pipeline-parallel-size`.",
    )
    DATA_PARALLEL = (
        "data_parallel",
        Scope.SERVER,
        "Data parallelism whose ranks step together: on an MoE model, or under an "
        "external launcher.",
        "Drop `--data-parallel-size`, and run several servers.",
    )
    CONTEXT_PARALLEL = (
        "context_parallel",
        Scope.SERVER,
        "Decode or prefill context parallelism.",
        "Drop `--decode-context-parallel-size` and `--prefill-context-parallel-size`.",
    )
    MICRO_BATCHING = (
        "micro_batching",
        Scope.SERVER,
        "Micro-batching other than under pure tensor parallelism.",
        "Drop `--enable-dbo` and `--ubatch-size`.",
    )
    EPLB = (
        "eplb",
        Scope.SERVER,
        "Expert load balancing.",
        "Drop `--enable-eplb`.",
    )
    EXECUTOR = (
        "executor",
        Scope.BURSTS,
        "Your own executor class, or fault tolerance.",
        "`--distributed-executor-backend` `mp`, `ray` or `external_launcher`",
    )
    CUSTOM_WORKER = (
        "custom_worker",
        Scope.SERVER,
        "Your own `--worker-cls`.",
        "Use `--worker-extension-cls`.",
    )
    CUSTOM_SCHEDULER = (
        "custom_scheduler",
        Scope.BURSTS,
        "Your own `--scheduler-cls`. Its steps are not counted.",
        "Drop `--scheduler-cls`.",
    )
    CUSTOM_SAMPLER = (
        "custom_sampler",
        Scope.BURSTS,
        "Custom logits processors, or watermarking.",
        "Drop `--logits-processors` and `--watermark-config`.",
    )
    SHARDED_SAMPLING = (
        "sharded_sampling",
        Scope.BURSTS,
        "Batch-sharded sampling.",
        "Drop `--enable-batch-sharded-sampling`.",
    )
    WEIGHT_PREFETCH = (
        "weight_prefetch",
        Scope.SERVER,
        "Weights are offloaded with prefetching.",
        "Use `--cpu-offload-gb` in place of `--offload-group-size`.",
    )
    PER_STEP_OUTPUT = (
        "per_step_output",
        Scope.BURSTS,
        "Routed experts, sampling masks, NaN counts, or graph, MFU or iteration "
        "metrics.",
        "Drop `--enable-return-routed-experts`, `--return-sampling-mask`, "
        "`VLLM_COMPUTE_NANS_IN_LOGITS`, `--cudagraph-metrics`, `--enable-mfu-metrics` "
        "or `--enable-logging-iteration-details`.",
    )
    SELF_CHECK = (
        "self_check",
        Scope.BURSTS,
        "A graph failed its self-check at start-up. If it was for one kind of sampling,"
        " only the steps that need that kind lose the fast path.",
        "Report the logged error.",
    )
    MODEL_CHANGED = (
        "model_changed",
        Scope.BURSTS,
        "Code or a tensor that the graphs hold was replaced after start-up.",
        "Ban tokens with `logit_bias` or `allowed_token_ids`, and update weights in "
        "place.",
    )


def unmet(**conditions: object) -> list[Reason]:
    """Each keyword is a reason's label, and its value what avoids that reason."""
    return [reason_named(label) for label, is_met in conditions.items() if not is_met]


def first_unmet(**conditions: object) -> Reason | None:
    return next(iter(unmet(**conditions)), None)


def reason_named(label: str) -> Reason:
    return Reason[label.upper()]


def markdown_table(scope: Scope) -> str:
    rows = (f"| `{r}` | {r.meaning} | {r.remedy} |" for r in Reason if r.scope is scope)
    return "\n".join(["| reason | meaning | what you can do |", "|---|---|---|", *rows])


if __name__ == "__main__":
    for each in Scope:
        print(each.value, markdown_table(each), sep="\n\n", end="\n\n")
