"""Torch versions of the two CUDA kernels with which DFlash makes its context's KV."""

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from vllm_overlay.host.shims import replace
from vllm_overlay.host.streams import kernel


def install() -> None:
    replace(_custom_ops, rms_norm=_rms_norm, rotary_embedding=_rotate)


@kernel
def _rms_norm(
    output: torch.Tensor,
    values: torch.Tensor,  # [..., width]
    weight: torch.Tensor,  # [width], or one such row for each of the first dimension
    epsilon: float,
) -> None:
    normed = torch.nn.functional.rms_norm(values, values.shape[-1:], eps=epsilon)
    torch.mul(normed.movedim(0, -2), weight, out=output.movedim(0, -2))


@kernel
def _rotate(
    positions: torch.Tensor,  # [num_tokens]
    query: torch.Tensor,  # [num_tokens, num_heads * head_size]
    key: torch.Tensor | None,
    head_size: int,
    cos_sin: torch.Tensor,  # [max_position, rotary_dim]
    is_neox: bool,
) -> None:
    rotated = RotaryEmbedding.forward_static(
        positions, query, key, head_size, cos_sin.shape[1], cos_sin, is_neox
    )
    for target, values in zip((query, key), rotated):
        if target is not None and values is not None:
            target.copy_(values)
