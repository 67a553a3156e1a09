"""Torch versions of vLLM's two LoRA kernels, which take only 16-bit floats.

They read the same metadata, and their grid is as frozen in a graph as the real one.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.lora.punica_wrapper import punica_gpu

from vllm_overlay.host.memory import mark_host
from vllm_overlay.host.shims import replace
from vllm_overlay.host.streams import kernel

Groups = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def make_punica_wrapper(*args: Any, **kwargs: Any) -> punica_gpu.PunicaWrapperGPU:
    replace(punica_gpu, lora_shrink=_shrink, lora_expand=_expand)
    wrapper = punica_gpu.PunicaWrapperGPU(*args, **kwargs)
    for meta in wrapper.token_mapping_meta, wrapper.prompt_mapping_meta:
        mark_host(meta.no_lora_flag_cpu)
        mark_host(meta.num_active_loras_cpu)
        mark_host(meta.default_num_active_loras_cpu)
    return wrapper


def _groups_in_grid(metadata: Sequence[torch.Tensor]) -> Groups | None:
    _, sorted_tokens, sizes, starts, lora_indices, no_lora, num_active = metadata
    if no_lora.item():
        return None
    return sorted_tokens, sizes, starts, lora_indices[: int(num_active)]


def _tokens_by_lora(groups: Groups) -> Iterator[tuple[int, torch.Tensor]]:
    sorted_tokens, *columns = groups
    for size, start, index in zip(*(column.tolist() for column in columns)):
        if index >= 0:
            yield index, sorted_tokens[start : start + size].long()


def _shrink(
    inputs: torch.Tensor,  # [num_tokens, hidden_size]
    weights: Sequence[torch.Tensor],  # by slice, [max_loras, 1, rank, hidden_size]
    output: torch.Tensor,  # [num_slices, num_tokens, rank]
    *metadata_and_scale: Any,
    split_k_reduction: str,
) -> None:
    *metadata, scale = metadata_and_scale
    if groups := _groups_in_grid(metadata):
        _shrink_kernel(inputs, weights, output, groups, scale)


@kernel
def _shrink_kernel(
    inputs: torch.Tensor,
    weights: Sequence[torch.Tensor],
    output: torch.Tensor,
    groups: Groups,
    scale: float,
) -> None:
    output.zero_()
    for index, tokens in _tokens_by_lora(groups):
        for part, weight in zip(output, weights):
            part[tokens] = inputs[tokens] @ weight[index, 0].T * scale


def _expand(
    inputs: torch.Tensor,  # [num_slices, num_tokens, rank]
    weights: Sequence[torch.Tensor],  # by slice, [max_loras, 1, width, rank]
    output: torch.Tensor,  # [num_tokens, the slices' widths]
    *metadata: torch.Tensor,
    offset_start: int = 0,
    add_inputs: bool = False,
) -> None:
    if groups := _groups_in_grid(metadata):
        _expand_kernel(inputs, weights, output[:, offset_start:], groups, add_inputs)


@kernel
def _expand_kernel(
    inputs: torch.Tensor,
    weights: Sequence[torch.Tensor],
    output: torch.Tensor,
    groups: Groups,
    adds: bool,
) -> None:
    for index, tokens in _tokens_by_lora(groups):
        slices = [x[tokens] @ weight[index, 0].T for x, weight in zip(inputs, weights)]
        delta = torch.cat(slices, dim=1)
        output[:, : delta.shape[1]].index_put_((tokens,), delta, accumulate=adds)
