"""vLLM's Triton attention, on whose metadata the host platform also runs."""

from vllm.v1.attention.backends.triton_attn import TritonAttentionMetadataBuilder
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter


class TritonAttention(AttentionAdapter):
    """Reads lengths and block tables from the device, and has no schedule.

    A parked row has no KV slot, so it only reads its own first tokens.
    """

    has_ragged_graphs = True

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        return group.backend.get_builder_cls() is TritonAttentionMetadataBuilder
