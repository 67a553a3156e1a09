"""Models that keep a recurrent state beside their KV cache."""

from itertools import chain

import torch
from vllm.config.mamba import MambaBackendEnum
from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.adapters.default_state import DefaultState
from vllm_overlay.worker.adapters.recurrent_layers import RecurrentLayers, is_recurrent


class HybridState(DefaultState):
    """`RecurrentLayers` keeps a parked row from its state, which leaves it no output.

    vLLM's own update of the requests, in the sampling graph, skips such a row.
    """

    _managers = (*DefaultState._managers, MambaManager)

    @classmethod
    def serves(cls, runner: GPUModelRunner) -> bool:
        if not runner.model_config.is_hybrid:
            return False
        from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

        groups = [*chain(*runner.attn_groups)]
        recurrent = [*filter(is_recurrent, groups)]
        drafters_groups = chain(*getattr(runner.speculator, "attn_groups", ()))
        return (
            cls._has_state(runner, MambaHybridModelState)
            and len(recurrent) < len(groups)
            and all(map(RecurrentLayers.serves, recurrent))
            and not any(map(is_recurrent, drafters_groups))
        )

    def serves_kv_cache(self) -> bool:
        """The other ways to keep a state have kernels of their own."""
        runner = self.runner
        return (
            super().serves_kv_cache()
            and not runner.cache_config.use_replayssm
            and runner.vllm_config.mamba_config.backend == MambaBackendEnum.TRITON
            and all(
                # vLLM gives no block to a state that one step passes over.
                group.block_size >= runner.decode_query_len
                for group in runner.kv_cache_config.kv_cache_groups
            )
        )

    def allows_ragged_graphs(self) -> bool:
        """A prompt's recurrent kernels take tables of chunks from the host."""
        return False

    def before_sampling(self, live_slots: torch.Tensor) -> None:
        """The sampler and the drafter read every row, and need finite values."""
        manager, length = self.runner.cudagraph_manager, self.runner.decode_query_len
        assert manager is not None
        assert manager.hidden_states is not None
        is_parked = (live_slots < 0)[:, None]
        for states in manager.hidden_states, *manager.aux_hidden_states:
            by_row = states[: len(live_slots) * length].view(len(live_slots), -1)
            by_row.masked_fill_(is_parked, 1)  # Zeros would make all logits tie.
