"""One adapter for each attention backend and kind of model state that can burst.

To support another, write its adapter and list it here.
"""

from itertools import chain
from typing import NamedTuple

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from vllm_overlay.reasons import Reason, unmet
from vllm_overlay.worker.adapters.base import Adapter, AttentionAdapter, StateAdapter
from vllm_overlay.worker.adapters.composite import Composite
from vllm_overlay.worker.adapters.default_state import DefaultState
from vllm_overlay.worker.adapters.flash_attention import FlashAttention
from vllm_overlay.worker.adapters.flashinfer import FlashInfer
from vllm_overlay.worker.adapters.hybrid_state import HybridState
from vllm_overlay.worker.adapters.latent_attention import LatentAttention
from vllm_overlay.worker.adapters.lora import Lora
from vllm_overlay.worker.adapters.recurrent_layers import RecurrentLayers, is_recurrent
from vllm_overlay.worker.adapters.triton_attention import TritonAttention

_STATES: tuple[type[StateAdapter], ...] = (DefaultState, HybridState)
_BACKENDS: tuple[type[AttentionAdapter], ...] = (
    FlashAttention,
    TritonAttention,
    FlashInfer,
    Composite,
    LatentAttention,
    RecurrentLayers,
)


class Adapters(NamedTuple):
    """Those that together cover one runner's model."""

    attention: list[AttentionAdapter]
    state: StateAdapter
    lora: Lora | None

    def in_order(self) -> list[Adapter]:
        """LoRA precedes the state, which may run the model's embedding."""
        return list(filter(None, [*self.attention, self.lora, self.state]))


def can_burst(group: AttentionGroup, config: VllmConfig) -> bool:
    return any(
        cls.serves(group) and cls.serves_config(group, config) for cls in _BACKENDS
    )


def _find_state(runner: GPUModelRunner) -> StateAdapter | None:
    return next((cls(runner) for cls in _STATES if cls.serves(runner)), None)


def reasons_against_adapters(runner: GPUModelRunner) -> list[Reason]:
    state = _find_state(runner)
    return unmet(
        model_type=state,
        # No flag picks a recurrent layer's backend, so that is the model's type alone.
        attention_backend=all(
            can_burst(group, runner.vllm_config) or (is_recurrent(group) and not state)
            for group in chain(*runner.attn_groups)
        ),
        kv_cache_type=not state or state.serves_kv_cache(),
    )


def find_adapters(runner: GPUModelRunner) -> Adapters:
    """For a runner with no reason against them."""
    state, groups = _find_state(runner), [*chain(*runner.attn_groups)]
    assert state is not None
    return Adapters(
        [cls(runner) for cls in _BACKENDS if any(map(cls.serves, groups))],
        state,
        Lora(runner) if runner.lora_config else None,
    )
