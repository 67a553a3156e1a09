"""FlashAttention 2, 3 and 4."""

from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter


class FlashAttention(AttentionAdapter):
    """Reads lengths from the device, where version 3 also makes its schedule.

    A parked row has no KV slot, so it only reads its own first tokens.
    """

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

        # A subclass may plan on the host.
        return type(group.get_metadata_builder(0)) is FlashAttentionMetadataBuilder
