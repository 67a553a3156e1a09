"""Backends that give an image's prompt to Triton attention, and the rest to another."""

import dataclasses

from vllm.config import VllmConfig
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter
from vllm_overlay.worker.adapters.flash_attention import FlashAttention
from vllm_overlay.worker.adapters.flashinfer import FlashInfer
from vllm_overlay.worker.adapters.triton_attention import TritonAttention

_NAMES = "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"  # Others may route otherwise.
_CHILDREN = FlashAttention, FlashInfer, TritonAttention


class Composite(AttentionAdapter):
    """A decode is past every image, so it always goes to the causal child.

    That child's adapter says why a parked row is harmless. The host routes each step
    with prompts, so those keep vLLM's graphs.
    """

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        is_subclass = "causal_backend_cls" not in vars(group.backend)
        return not is_subclass and group.backend.get_name() in _NAMES

    @classmethod
    def serves_config(cls, group: AttentionGroup, config: VllmConfig) -> bool:
        backend = vars(group.backend)["causal_backend_cls"]
        child = dataclasses.replace(group, backend=backend)
        return any(
            adapter.serves(child) and adapter.serves_config(child, config)
            for adapter in _CHILDREN
        )
