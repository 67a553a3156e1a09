"""vLLM's Triton attention, on whose metadata the host platform also runs."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter


class TritonAttention(AttentionAdapter):
    """Reads lengths and block tables from the device, and has no schedule.

    A parked row has no KV slot, so it only reads its own first tokens.
    """

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        return type(group.get_metadata_builder(0)) is TritonAttentionMetadataBuilder
