"""FlashInfer's TRTLLM and XQA decode kernels. Its native one plans on the host."""

from vllm.config import VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.worker.adapters.base import AttentionAdapter, builder_name

_BUILDER = "vllm.v1.attention.backends.flashinfer.FlashInferMetadataBuilder"


class FlashInfer(AttentionAdapter):
    """Both read lengths and block tables from the device, and have no schedule.

    The host splits prompts from decodes, so prompts keep vLLM's graphs. A parked row
    has no KV slot, so it only reads its own first tokens.
    """

    @classmethod
    def serves(cls, group: AttentionGroup) -> bool:
        return builder_name(group) == _BUILDER

    @classmethod
    def serves_config(cls, group: AttentionGroup, config: VllmConfig) -> bool:
        """From Hopper on, only those two kernels can graph a batch with drafts."""
        if config.attention_config.use_non_causal:  # The host reads the lengths.
            return False
        builder = group.backend.get_builder_cls()
        with set_current_vllm_config(config):
            return (
                current_platform.has_device_capability(90)
                and builder.get_cudagraph_support(config, group.kv_cache_spec)
                == AttentionCGSupport.UNIFORM_BATCH
            )
