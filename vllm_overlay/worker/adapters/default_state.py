"""Models whose only state is their KV cache."""

from typing import cast

import numpy as np
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.v1.core.single_type_kv_cache_manager import (
    DFlashSlidingWindowManager,
    FullAttentionManager,
    SlidingWindowManager,
)
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_overlay.worker.adapters.base import StateAdapter, StepInputs


class DefaultState(StateAdapter):
    """Embeds tokens for a model that takes embeddings, and writes M-RoPE positions.

    Media lie in prompts, whose steps are vLLM's. All that they leave behind is KV, and
    a constant by which the request's later positions are shifted.

    Nothing here outlives the step, so a parked row changes nothing.
    """

    # These allocate by length alone.
    _managers: tuple[type, ...] = (
        FullAttentionManager,
        SlidingWindowManager,
        DFlashSlidingWindowManager,
    )

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self._state = cast(DefaultModelState, runner.model_state)

    @classmethod
    def serves(cls, runner: GPUModelRunner) -> bool:
        return cls._has_state(runner, DefaultModelState)

    @staticmethod
    def _has_state(runner: GPUModelRunner, kind: type[DefaultModelState]) -> bool:
        """A realtime model takes media in every step."""
        state = runner.model_state
        return type(state) is kind and not (
            state.supports_mm_inputs and state.encoder_runner.is_realtime
        )

    def serves_kv_cache(self) -> bool:
        return not self.runner.cache_config.kv_sharing_fast_prefill and all(
            group.manager_cls in self._managers
            for group in self.runner.kv_cache_config.kv_cache_groups
        )

    def allows_ragged_graphs(self) -> bool:
        """Some models' attention masks depend on what each prompt holds."""
        model = self.runner.model_config
        return (
            not model.is_mm_prefix_lm
            and model.rswa_window is None
            and self._takes_media_by_embeddings_alone()
        )

    def _takes_media_by_embeddings_alone(self) -> bool:
        """Otherwise a step with media needs Python that no FULL graph runs.

        A model that merges media its own way may leave state for `forward` to use and
        clear, as Qwen3-VL does. A drafter merges them inside its forward pass.
        """
        if not self._state.supports_mm_inputs:
            return True
        embed = getattr(self.runner.model.embed_input_ids, "__func__", None)
        drafter = self.runner.speculator
        return embed is SupportsMultiModal.embed_input_ids and not (
            drafter and drafter.supports_mm_inputs
        )

    def position_deltas(self) -> np.ndarray | None:
        rope = self._state.rope_state
        return None if rope is None else rope.prefill_delta.np

    def prepare(self, inputs: StepInputs) -> None:
        batch, num_tokens = inputs.batch, len(inputs.token_rows)
        if self.runner.uses_inputs_embeds:
            # Padding may hold an earlier prompt's placeholders, past the vocabulary.
            input_ids = batch.input_ids.masked_fill(batch.is_padding, 0)
            self._state.dummy_inputs_embeds(num_tokens, input_ids)  # Embeds them.
        if (rope := self._state.rope_state) is not None:
            deltas = inputs.position_deltas[inputs.row_slots[inputs.token_rows]]
            positions = (batch.positions + deltas).masked_fill_(batch.is_padding, 0)
            # An image's delta is negative, and would take a parked row below zero.
            rope.get_positions(num_tokens).copy_(positions.clamp_(min=0))
