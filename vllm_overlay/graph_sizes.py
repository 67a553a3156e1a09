"""Default graph sizes. They follow from the config alone, so all ranks agree."""

import contextlib
import math
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING

from vllm.config.utils import is_runtime_default
from vllm.utils.math_utils import round_up

if TYPE_CHECKING:
    from vllm.config import CompilationConfig, VllmConfig

_MIN_TOKENS = 512  # vLLM's own limit


def _work_per_launched_layer() -> float:
    """The GPU's multiply-adds in the 1.2 ms that the host takes to launch a layer.

    Past that, a graph cannot help. Each figure follows from a card's rated speed.
    """
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability()
    if capability is None or capability.major in (9, 10):  # H100
        return 3e11
    return 1e11 if capability.to_int() == 80 else 5e10  # A100, or else an RTX 4090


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
    num_tokens = round_up(int(_work_per_launched_layer() / work_per_token(config)), 256)
    return min(
        max(num_tokens, _MIN_TOKENS), config.scheduler_config.max_num_batched_tokens
    )


def finer_sizes(limit: int, growth: float) -> list[int]:
    """Multiples of 16 up to `limit`. Past 256, none is over `growth` times the last."""
    sizes = [limit]
    while (size := sizes[-1]) > 16:
        smaller = round_up(math.ceil(size / growth), 16)
        sizes.append(min(smaller, round_up(size, 16) - 16))
    return sizes[::-1]


def apply_graph_defaults(config: "VllmConfig") -> None:
    """vLLM's own sizes stay, and ours go on from them. Any that the user set hold."""
    compilation = config.compilation_config
    if is_runtime_default(compilation.cudagraph_mode):
        compilation.prefer_ragged_cudagraphs = True
    if (
        compilation.cudagraph_capture_sizes is not None
        or compilation.max_cudagraph_capture_size is not None
        # FlashAttention MLA's split buffers grow with the largest graph, to gigabytes.
        or config.model_config.use_mla
    ):
        return
    num_tokens = max_graph_tokens(config)
    # With LoRA each size is captured twice, and each capture takes far longer.
    growth = 1.16 if config.lora_config else 1.06
    compilation.extra_ragged_cudagraph_token_sizes = finer_sizes(num_tokens, growth)
    # With drafts, a step that has no graph loses the drafter's, whose layers are small.
    max_rows = config.scheduler_config.max_num_seqs
    if config.speculative_config is None:
        max_rows = min(max_rows, num_tokens)
    length = config.uniform_decode_query_len
    sizes = {size // length for size in finer_sizes(max_rows * length, growth)}
    compilation.extra_decode_cudagraph_request_sizes = sorted(sizes)


@contextlib.contextmanager
def without_sizes(
    config: "CompilationConfig", tokens: Container[int], requests: Container[int] = ()
) -> Iterator[None]:
    """For the graph managers made meanwhile. vLLM refuses a lasting change."""
    prefill = config.prefill_cudagraph_capture_token_sizes or []
    decode = config.decode_cudagraph_capture_request_sizes or []
    saved = list(prefill), list(decode)
    prefill[:] = (size for size in prefill if size not in tokens)
    decode[:] = (size for size in decode if size not in requests)
    try:
        yield
    finally:
        prefill[:], decode[:] = saved
