"""Torch versions of the MoE and FP8 layers whose vLLM kernels are compiled CUDA."""

from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.kernels.linear import register_linear_kernel
from vllm.model_executor.kernels.linear.fp8.pytorch import (
    ChannelWiseTorchFp8LinearKernel,
)
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.platforms import PlatformEnum

from vllm_overlay.host.shims import replace
from vllm_overlay.host.streams import kernel


def install() -> None:
    replace(_custom_ops, topk_softmax=_topk_softmax)
    replace(UnquantizedFusedMoEMethod, forward_oot=_apply_experts, is_monolithic=False)
    register_linear_kernel(_Fp8LinearKernel, PlatformEnum.OOT, "fp8")


class _Fp8LinearKernel(ChannelWiseTorchFp8LinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None


@kernel
def _topk_softmax(
    weights: torch.Tensor,  # [num_tokens, top_k]
    expert_ids: torch.Tensor,  # [num_tokens, top_k]
    token_expert_indices: torch.Tensor,  # unused by `_apply_experts`
    router_logits: torch.Tensor,  # [num_tokens, num_experts]
    renormalize: bool,
    is_padding: torch.Tensor | None = None,  # [num_tokens]
) -> None:
    values, indices = router_logits.float().softmax(-1).topk(weights.shape[1])
    weights.copy_(values / values.sum(-1, keepdim=True) if renormalize else values)
    expert_ids.copy_(indices)
    if is_padding is not None:
        expert_ids[is_padding] = -1


def _apply_experts(
    method: UnquantizedFusedMoEMethod,
    layer: Any,
    x: torch.Tensor,  # [num_tokens, hidden_size]
    topk_weights: torch.Tensor,  # [num_tokens, top_k]
    topk_ids: torch.Tensor,  # [num_tokens, top_k]
    **shared_experts: Any,
) -> torch.Tensor:
    """Runs every expert on every token, so that no shape depends on the routing."""
    if (
        layer.activation.value != "silu"
        or method.moe.has_bias
        or layer.expert_map is not None
    ):
        raise NotImplementedError("The host platform has only plain SiLU experts.")
    experts = torch.arange(len(layer.w2_weight), device=x.device)
    shares = (topk_weights[:, :, None] * (topk_ids[:, :, None] == experts)).sum(1)
    gate, up = (x @ layer.w13_weight.mT).chunk(2, dim=-1)
    outputs = (torch.nn.functional.silu(gate) * up) @ layer.w2_weight.mT
    return (outputs * shares.T[:, :, None]).sum(0)
