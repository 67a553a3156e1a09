"""Default graph sizes. They follow from the config alone, so all ranks agree."""

from typing import TYPE_CHECKING

from vllm.config.utils import is_runtime_default
from vllm.utils.math_utils import round_up

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# The host takes about 1.2 ms to launch a layer with no graph, in which time a Hopper
# GPU does this many multiply-adds. Past that, a graph cannot help.
_WORK_PER_LAUNCHED_LAYER = 3e11
_MIN_TOKENS = 512  # vLLM's own limit


def _layer_widths(config: "VllmConfig") -> tuple[int, int]:
    """The hidden size, and the feed-forward width that one token passes through."""
    hidden, text = (
        config.model_config.get_hidden_size(),
        config.model_config.hf_text_config,
    )
    width = getattr(text, "moe_intermediate_size", None) or getattr(
        text, "intermediate_size", None
    )
    num_experts = getattr(text, "num_experts_per_tok", None) or 1
    # Some models vary these by layer, or name them otherwise.
    if isinstance(width, int) and isinstance(num_experts, int):
        return hidden, width * num_experts
    return hidden, 4 * hidden


def work_per_token(config: "VllmConfig") -> int:
    """Multiply-adds in one layer on one rank, roughly."""
    hidden, width = _layer_widths(config)
    return (
        hidden * (4 * hidden + 3 * width) // config.parallel_config.tensor_parallel_size
    )


def bytes_per_token(config: "VllmConfig") -> int:
    """Twice a layer's activations: the warm-up does not use the graph's pool."""
    hidden, width = _layer_widths(config)
    dtype = config.model_config.dtype
    assert not isinstance(dtype, str)
    return 2 * (8 * hidden + 3 * width) * dtype.itemsize


def max_graph_tokens(config: "VllmConfig") -> int:
    """The batch size up to which the host, and not the GPU, would set the step time."""
    num_tokens = round_up(int(_WORK_PER_LAUNCHED_LAYER / work_per_token(config)), 256)
    return min(
        max(num_tokens, _MIN_TOKENS), config.scheduler_config.max_num_batched_tokens
    )


def apply_graph_defaults(config: "VllmConfig") -> None:
    """Fill in only what the user has left unset."""
    from vllm.platforms import current_platform

    compilation = config.compilation_config
    if is_runtime_default(compilation.cudagraph_mode):
        compilation.prefer_ragged_cudagraphs = True
    if (
        compilation.cudagraph_capture_sizes is not None
        or compilation.max_cudagraph_capture_size is not None
        # Blackwell and the host platform have limits of their own, and no cliff.
        or current_platform.get_cudagraph_capture_defaults(config).max_prefill_tokens
    ):
        return
    num_tokens = max_graph_tokens(config)
    if (
        compilation.prefill_cudagraph_capture_token_sizes is None
        and compilation.max_prefill_cudagraph_capture_tokens is None
    ):
        compilation.max_prefill_cudagraph_capture_tokens = num_tokens
    if (
        compilation.decode_cudagraph_capture_request_sizes is None
        and compilation.max_decode_cudagraph_capture_requests is None
    ):
        if config.speculative_config is not None:
            # Without its graph a step loses the drafter's, whose layers are small.
            num_seqs = config.scheduler_config.max_num_seqs
            num_tokens = max(num_tokens, num_seqs * config.uniform_decode_query_len)
        compilation.max_decode_cudagraph_capture_requests = num_tokens
        if compilation.max_decode_cudagraph_capture_tokens is None:
            compilation.max_decode_cudagraph_capture_tokens = num_tokens
