"""Writes all that a step needs from the host with one launch."""

from collections.abc import Sequence

import torch
from vllm.v1.worker.gpu.buffer_utils import FusedStagedWriter, StagedWriteTensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class PackedUpload:
    """Covers vLLM's request state and block tables, and the tensors in `more`."""

    def __init__(
        self, runner: GPUModelRunner, more: Sequence[StagedWriteTensor]
    ) -> None:
        states = runner.req_states
        self._tensors = [
            states.total_len,
            states.all_token_ids,
            states.num_computed_tokens,
            *runner.block_tables.block_tables,
            *more,
        ]
        assert all(tensor.dtype == torch.int32 for tensor in self._tensors)
        self._pointers, self._strides = torch.tensor(
            [[t.gpu.data_ptr(), t.gpu.stride(0)] for t in self._tensors],
            device=runner.device,
        ).T.contiguous()
        # The kernel reads host buffers in place. A turn in flight can hold two sets:
        # one for its prompts, and one for its burst.
        self._writer = FusedStagedWriter(
            runner.device,
            max_writes=len(self._tensors) * runner.max_num_reqs,
            max_concurrency=2 * runner.vllm_config.max_concurrent_batches,
        )

    def launch(self) -> None:
        self._writer.apply(self._tensors, self._pointers, self._strides)
