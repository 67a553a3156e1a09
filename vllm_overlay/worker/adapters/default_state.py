"""Models whose only state is their KV cache."""

from typing import cast

import numpy as np
from vllm.v1.core.single_type_kv_cache_manager import (
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_overlay.worker.adapters.base import StateAdapter, StepInputs


class DefaultState(StateAdapter):
    """Embeds tokens for a model that takes embeddings, and writes M-RoPE positions.

    Neither outlives the step, so a parked row changes nothing.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._state = cast(DefaultModelState, runner.model_state)

    @classmethod
    def serves(cls, runner: GPUModelRunner) -> bool:
        state = runner.model_state
        return type(state) is DefaultModelState and not (
            state.supports_mm_inputs and state.encoder_runner.is_realtime
        )

    def serves_kv_cache(self) -> bool:
        """These two allocate by length alone."""
        return not self.runner.cache_config.kv_sharing_fast_prefill and all(
            group.manager_cls in (FullAttentionManager, SlidingWindowManager)
            for group in self.runner.kv_cache_config.kv_cache_groups
        )

    def allows_ragged_graphs(self) -> bool:
        """Some models' attention masks depend on what each prompt holds."""
        model = self.runner.model_config
        return not model.is_mm_prefix_lm and model.rswa_window is None

    def position_deltas(self) -> np.ndarray | None:
        rope = self._state.rope_state
        return None if rope is None else rope.prefill_delta.np

    def prepare(self, inputs: StepInputs) -> None:
        batch, num_tokens = inputs.batch, len(inputs.token_rows)
        if self.runner.uses_inputs_embeds:
            self._state.dummy_inputs_embeds(num_tokens, batch.input_ids)  # Embeds them.
        if (rope := self._state.rope_state) is not None:
            deltas = inputs.position_deltas[inputs.row_slots[inputs.token_rows]]
            rope.get_positions(num_tokens).copy_(batch.positions + deltas)
