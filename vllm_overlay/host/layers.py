"""Torch versions of the layers whose vLLM kernels Triton's interpreter cannot run."""

from itertools import pairwise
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
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    ChunkGatedDeltaRule,
)
from vllm.platforms import PlatformEnum
from vllm.v1.worker import mamba_utils

from vllm_overlay.host.shims import replace
from vllm_overlay.host.streams import kernel


def install() -> None:
    replace(_custom_ops, topk_softmax=_topk_softmax)
    replace(UnquantizedFusedMoEMethod, forward_oot=_apply_experts, is_monolithic=False)
    register_linear_kernel(_Fp8LinearKernel, PlatformEnum.OOT, "fp8")
    replace(ChunkGatedDeltaRule, forward_native=_chunk_gated_delta_rule)
    # Each tile of a state's copy is a program, which nearly always has nothing to do.
    replace(mamba_utils, _TEMPORAL_TILES=1)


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


def _chunk_gated_delta_rule(
    layer: ChunkGatedDeltaRule,
    *,
    initial_state: torch.Tensor,
    cu_seqlens: torch.Tensor,
    use_qk_l2norm_in_kernel: bool,
    **inputs: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """For prompts, whose kernel refuses float32. Decodes run vLLM's own."""
    q, k, v, g, beta = (inputs[name][0] for name in ("q", "k", "v", "g", "beta"))
    if use_qk_l2norm_in_kernel:
        q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    states, output = initial_state.clone(), torch.empty_like(v)
    _delta_rule(q, k, v, g, beta, cu_seqlens, states, output)
    return output[None], states


@kernel
def _delta_rule(
    q: torch.Tensor,  # [num_tokens, num_key_heads, key_size]
    k: torch.Tensor,  # shaped like `q`
    v: torch.Tensor,  # [num_tokens, num_heads, value_size]
    log_decays: torch.Tensor,  # [num_tokens, num_heads]
    betas: torch.Tensor,  # [num_tokens, num_heads]
    query_start_loc: torch.Tensor,  # [num_reqs + 1]
    states: torch.Tensor,  # [num_reqs, num_heads, value_size, key_size]
    output: torch.Tensor,  # shaped like `v`
) -> None:
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1)[..., None] for x in (q, k))
    for state, span in zip(states, pairwise(query_start_loc.tolist())):
        for i in range(*span):
            state *= log_decays[i, :, None, None].exp()
            error = v[i, ..., None] - state @ k[i]
            state += betas[i, :, None, None] * error @ k[i].mT
            output[i] = (state @ q[i])[..., 0] * k.shape[2] ** -0.5
