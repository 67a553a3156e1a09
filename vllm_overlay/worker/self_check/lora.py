"""Made-up LoRAs, and vLLM's own mapping to set beside the graphs'."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from vllm.lora.layers import LoRAMapping
from vllm.lora.ops.triton_ops import LoRAKernelMeta
from vllm.lora.request import LoRARequest
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.lora_utils import NO_LORA_ID
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.adapters.lora import Lora

# What a layer's LoRA adds, relative to its input. It is far above rounding.
_STRENGTH = 0.2


@contextlib.contextmanager
def made_up_loras(lora: Lora | None) -> Iterator[None]:
    """vLLM's dummy LoRAs, with random weights: theirs are zero, and hide any fault."""
    if lora is None:
        yield
        return
    runner = lora.runner
    with runner.maybe_setup_dummy_loras(runner.lora_config):
        requests = {each for row in range(3) if (each := lora_for(runner, row))}
        runner.lora_manager.set_active_adapters(requests, None)
        for weight, gain in _weights(lora):
            weight.normal_(std=gain / weight.shape[-1] ** 0.5)
        yield
        for weight, _ in _weights(lora):
            weight.zero_()


def _weights(lora: Lora) -> Iterator[tuple[torch.Tensor, float]]:
    for module in lora.manager.modules.values():
        for name, value in vars(module).items():
            # An MoE layer also has lists of these names, which hold only views.
            if name.endswith("_stacked") and isinstance(value, torch.Tensor | tuple):
                gain = _STRENGTH if "lora_b" in name else 1
                for weight in value if isinstance(value, tuple) else [value]:
                    yield weight, gain


def lora_for(runner: GPUModelRunner, row: int) -> LoRARequest | None:
    """Within `made_up_loras`, rows take one LoRA, none, and another, in turn."""
    lora_ids = sorted(runner.list_loras()) if runner.lora_config else []
    if not lora_ids or row % 3 == 1:
        return None
    lora_id = lora_ids[0 if row % 3 else -1]
    return LoRARequest(f"_overlay_check_{lora_id}", lora_id, "/not/a/real/path")


def map_as_vllm(runner: GPUModelRunner, batch: InputBatch) -> None:
    if runner.lora_config:
        by_logit, by_token, requests = runner.lora_state.make_lora_inputs(
            batch.req_ids,
            batch.idx_mapping_np,
            batch.num_scheduled_tokens,
            np.diff(batch.cu_num_logits_np),
        )
        mapping = LoRAMapping(by_token, by_logit)
        runner.lora_manager.set_active_adapters(requests, mapping)


def compute_logits(
    runner: GPUModelRunner,
    hidden_states: torch.Tensor,  # [num_logits, hidden_size]
    loras: Sequence[LoRARequest | None],  # by logit
) -> torch.Tensor:
    if runner.lora_config:
        lora_ids = tuple(each.lora_int_id if each else NO_LORA_ID for each in loras)
        mapping = LoRAMapping(lora_ids, lora_ids)
        runner.lora_manager.set_active_adapters(set(filter(None, loras)), mapping)
    return runner.model_state.compute_sample_logits(hidden_states)


def forward_mapping(lora: Lora | None, num_tokens: int) -> dict[str, torch.Tensor]:
    """All that the forward pass reads of the mapping."""
    if lora is None:
        return {}
    return _by_name(lora.punica.token_mapping_meta, num_tokens, "token") | {
        "token_lora_indices": lora.punica.token_lora_indices,
        "the embedding's LoRAs": lora.punica._embeddings_indices[:num_tokens],
    }


def head_mapping(lora: Lora | None, num_logits: int) -> dict[str, torch.Tensor]:
    if lora is None or not lora.has_head:
        return {}
    return _by_name(lora.punica.prompt_mapping_meta, num_logits, "logit")


def _by_name(meta: LoRAKernelMeta, count: int, item: str) -> dict[str, torch.Tensor]:
    return {
        f"LoRAs by {item}": meta.token_lora_mapping[:count],
        f"{item}s by LoRA": meta.token_indices_sorted_by_lora_ids[:count],
        f"the {item}s' active LoRAs": meta.active_lora_ids,
        f"each LoRA's number of {item}s": meta.num_tokens_per_lora,
        f"each LoRA's first {item}": meta.lora_token_start_loc,
    }
