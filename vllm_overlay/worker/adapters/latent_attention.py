"""Dense multi-head latent attention (MLA), on FlashAttention or Triton."""

from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter, builder_name

_BUILDERS = (
    "vllm.v1.attention.backends.mla.flashattn_mla.FlashAttnMLAMetadataBuilder",
    "vllm.v1.attention.backends.mla.triton_mla.TritonMLAMetadataBuilder",
)


class LatentAttention(AttentionAdapter):
    """Decodes read lengths from the device, where FlashAttention makes its schedule.

    The host plans a prompt's context in chunks, so prompts keep vLLM's graphs. A parked
    row has no KV slot, so it only reads its own first tokens.
    """

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        return builder_name(group) in _BUILDERS
