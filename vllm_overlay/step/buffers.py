"""What a burst takes from the host and gives back: one upload and one download."""

from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.async_utils import async_copy_to_np

from vllm_overlay.settings import MAX_STEPS
from vllm_overlay.step.kinds import MAX_LOGPROBS, NO_LOGPROBS


def _result_width(num_logprobs: int) -> int:
    """A result is: the token or -1, its rank, then pairs of id and logprob bits."""
    return 1 if num_logprobs == NO_LOGPROBS else 2 + 2 * (num_logprobs + 1)


class BurstResults(NamedTuple):
    """Host memory that is valid only once the download has finished."""

    packed: np.ndarray  # [num_rows, num_steps, result_width]

    @property
    def token_ids(self) -> np.ndarray:  # [num_rows, num_steps], -1 once a row is parked
        return self.packed[:, :, 0]

    @property
    def ranks(self) -> np.ndarray:  # [num_rows, num_steps]
        return self.packed[:, :, 1]

    @property
    def logprob_token_ids(
        self,
    ) -> np.ndarray:  # [num_rows, num_steps, num_logprobs + 1]
        return self.packed[:, :, 2::2]

    @property
    def logprobs(self) -> np.ndarray:  # [num_rows, num_steps, num_logprobs + 1]
        return self.packed.view(np.float32)[:, :, 3::2]


class BurstBuffers:
    def __init__(self, max_num_reqs: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._plan = zeros(3, round_up(max(max_num_reqs, 4), 2), dtype=torch.int64)
        self.step, self.num_rows = self._plan[0, :1], self._plan[0, 2:3]  # [1] each
        # Padding repeats row 0 in both. vLLM's sampling kernels need a real slot and
        # finite logits in every row, and only read the request's state.
        self.idx_mapping = self._plan[1]  # [max_num_reqs] row -> request slot
        self.logits_indices = self._plan[2]  # [max_num_reqs] row -> input token
        # [max_num_reqs] row -> request slot, or -1 for padding and parked rows
        self.live_idx_mapping = zeros(max_num_reqs, dtype=torch.int64) - 1

        self.zeros = zeros(max_num_reqs)
        self.ones = self.zeros + 1
        self.results = zeros(MAX_STEPS, max_num_reqs, _result_width(MAX_LOGPROBS))

    def upload(self, idx_mapping_np: np.ndarray) -> None:
        num_rows = len(idx_mapping_np)
        plan = np.zeros(self._plan.shape, np.int64)
        plan[0, 0], plan[0, 2] = -1, num_rows  # Each step begins by counting itself.
        plan[1, :num_rows], plan[1, num_rows:] = idx_mapping_np, idx_mapping_np[0]
        plan[2, :num_rows] = np.arange(num_rows)
        async_tensor_h2d(plan, out=self._plan)

    def download(
        self, num_rows: int, num_steps: int, num_logprobs: int
    ) -> BurstResults:
        """On the current stream, so the next burst cannot overwrite the source."""
        wanted = self.results[:num_steps, :num_rows, : _result_width(num_logprobs)]
        return BurstResults(async_copy_to_np(wanted.transpose(0, 1).contiguous()))
