"""LoRA, with any mix of adapters and the base model in a batch."""

from typing import Any, cast

import numpy as np
import torch
from vllm.lora.layers import LogitsProcessorWithLoRA
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.lora_utils import NO_LORA_ID
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.adapters.base import Adapter, StepInputs
from vllm_overlay.worker.adapters.lora_groups import write_groups


class Lora(Adapter):
    """The host loads a segment's LoRAs, and the device maps its tokens to them.

    The mapping does not outlive the step, so a parked row changes nothing.
    """

    def __init__(self, runner: GPUModelRunner) -> None:
        super().__init__(runner)
        self.manager = cast(Any, runner.model).lora_manager
        # There are more only with LoRA in an encoder, which `support.py` rules out.
        [self.punica] = self.manager.punica_wrapper_mapping.values()
        self.has_head = any(
            isinstance(module, LogitsProcessorWithLoRA)
            for module in self.manager.modules.values()
        )
        # [max_num_reqs] request slot -> its LoRA's index in the layers' weights, or -1
        self._indices_np = np.full(runner.max_num_reqs, -1, np.int32)
        self._indices = torch.tensor(self._indices_np, device=runner.device)

    def count_active(self, slots: np.ndarray) -> int:
        """What picks the forward graph. Beside a LoRA, the base model counts as one."""
        lora_ids = self.runner.lora_state.lora_ids[slots]
        return len(np.unique(lora_ids)) if lora_ids.any() else 0

    def stage(self, slots: np.ndarray) -> None:
        """Each write is queued behind the turn in flight, and none waits for it."""
        runner, state = self.runner, self.runner.lora_state
        lora_ids, first_rows, groups = np.unique(
            state.lora_ids[slots], return_index=True, return_inverse=True
        )
        req_id_of = runner.req_states.index_to_req_id
        req_ids = [req_id_of[slot] for slot in slots[first_rows].tolist()]
        runner.lora_manager.set_active_adapters(state.get_activate_loras(req_ids), None)
        index_of = self.manager.lora_index_to_id.index
        indices = np.array(
            [-1 if id_ == NO_LORA_ID else index_of(id_) for id_ in lora_ids.tolist()]
        )[groups]
        if (self._indices_np[slots] != indices).any():
            self._indices_np[slots] = indices
            async_tensor_h2d(self._indices_np.copy(), out=self._indices)
        # vLLM's own step skips a mapping that it believes to be on the device still.
        self.manager._last_mapping = None

    def prepare(self, inputs: StepInputs) -> None:
        write_groups(
            self.punica.token_mapping_meta,
            self._indices,
            inputs.row_slots,
            inputs.token_rows,
            self.runner.input_buffers.is_padding,
            self.punica._token_lora_indices,
            self.punica._embeddings_indices,
        )

    def prepare_logits(self, slots: torch.Tensor) -> None:
        """The device's work before the LM head, for logits of these request slots."""
        if self.has_head:
            write_groups(self.punica.prompt_mapping_meta, self._indices, slots)
