"""How much of a model the GPU reads for one token, which decides whether it gains."""

from typing import cast

import torch
from vllm.model_executor.models.interfaces import supports_multimodal
from vllm.platforms import current_platform


def active_weight_bytes(model: torch.nn.Module) -> int:
    """This leaves out encoders, and the experts that a token is not sent to."""
    if supports_multimodal(model):
        model = cast(torch.nn.Module, model.get_language_model())
    shares = dict.fromkeys(model.parameters(), 1.0)
    for module in model.modules():
        if moe := getattr(module, "moe_config", None):
            share = moe.experts_per_token / moe.num_experts
            shares |= dict.fromkeys(module.parameters(recurse=False), share)
    return int(sum(weight.nbytes * share for weight, share in shares.items()))


def least_read_ms(num_bytes: int) -> float | None:
    """At the peak bandwidth of this GPU's memory."""
    if not current_platform.is_cuda():
        return None
    gpu = torch.cuda.get_device_properties()
    bytes_per_ms = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8  # from kHz
    return num_bytes / bytes_per_ms if bytes_per_ms else None
