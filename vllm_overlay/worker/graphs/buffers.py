"""What a burst takes from the host, and what it gives back."""

from typing import NamedTuple

import numpy as np
import torch
from vllm.utils.math_utils import round_up
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from vllm_overlay.plan import MAX_LOGPROBS, NO_LOGPROBS
from vllm_overlay.settings import MAX_STEPS


def _result_width(num_logprobs: int) -> int:
    """A result is: the token or -1, its rank, then pairs of id and logprob bits."""
    return 1 if num_logprobs == NO_LOGPROBS else 2 + 2 * (num_logprobs + 1)


class Rows(NamedTuple):
    """The plan for a batch. Each is [num_rows]."""

    slots: np.ndarray
    query_lens: np.ndarray  # with the drafts
    num_drafts: np.ndarray
    num_steps: np.ndarray


class BurstResults(NamedTuple):
    """Host memory that is valid only once the download has finished."""

    packed: np.ndarray  # [num_rows, num_steps, decode_len, result_width]

    @property
    def token_ids(self) -> np.ndarray:  # [num_rows, num_steps, decode_len], or -1
        return self.packed[..., 0]

    @property
    def ranks(self) -> np.ndarray:  # shaped like `token_ids`
        return self.packed[..., 1]

    @property
    def logprob_token_ids(self) -> np.ndarray:  # shaped like `logprobs`
        return self.packed[..., 2::2]

    @property
    def logprobs(self) -> np.ndarray:  # [*token_ids.shape, num_logprobs + 1]
        return self.packed.view(np.float32)[..., 3::2]


class BurstBuffers:
    """The device memory in which one step of a segment leaves word for the next."""

    def __init__(
        self,
        max_num_reqs: int,
        max_num_tokens: int,
        decode_len: int,  # one token, and the drafts
        device: torch.device,
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self.decode_len = decode_len
        # Every part of the plan is 16-byte aligned, and holds 64-bit integers.
        self._ends = np.cumsum([2, 2, 2, *[round_up(max_num_reqs, 2)] * 4])
        self.plan = StagedWriteTensor(
            (1, 2 * (int(self._ends[-1]) + max_num_tokens)), torch.int32, device
        )
        parts = self.plan.gpu[0].view(torch.int64).tensor_split(self._ends.tolist())
        self.step, self.num_rows, self.num_tokens = (part[:1] for part in parts[:3])
        # Padding repeats row 0 in these four. vLLM's sampling kernels need a real slot
        # and finite logits in every row, and only read the request's state.
        self.idx_mapping = parts[3]  # [max_num_reqs] row -> request slot
        self.last_tokens = parts[4]  # [max_num_reqs] row -> index of its last token
        self.num_drafts = parts[5]  # [max_num_reqs]
        self.steps_left = parts[6]  # [max_num_reqs] counts down on the device
        self.token_rows = parts[7]  # [max_num_tokens] token -> row
        # [max_num_reqs] row -> request slot, or -1 for padding and parked rows
        self.live_idx_mapping = zeros(max_num_reqs, dtype=torch.int64) - 1

        self.zeros = zeros(max_num_reqs)
        # [max_num_reqs + 1] Every row has `decode_len` logits, whatever its drafts.
        self.cu_num_logits = decode_len * torch.arange(
            max_num_reqs + 1, dtype=torch.int32, device=device
        )
        self.num_sampled = zeros(max_num_reqs)  # 0 for a prompt that has not ended
        self.num_rejected = zeros(max_num_reqs)
        self.results = zeros(
            MAX_STEPS, max_num_reqs, decode_len, _result_width(MAX_LOGPROBS)
        )
        # The last step's tokens again, contiguous, so one copy takes them to a grammar.
        self.step_token_ids = zeros(max_num_reqs, decode_len)

    def stage(self, rows: Rows) -> None:
        num_rows, last_tokens = len(rows.slots), np.cumsum(rows.query_lens) - 1
        num_tokens = last_tokens[-1] + 1
        plan = np.empty(self._ends[-1] + num_tokens, np.int64)
        header, *by_row, token_rows = np.split(plan, self._ends[2:])
        header[::2] = -1, num_rows, num_tokens  # Each step begins by counting itself.
        columns = rows.slots, last_tokens, rows.num_drafts, rows.num_steps
        for part, values in zip(by_row, columns):
            part[:num_rows], part[num_rows:] = values, values[0]
        token_rows[:] = np.repeat(np.arange(num_rows), rows.query_lens)
        self.plan.stage_write(0, 0, plan.view(np.int32))

    def download(
        self, num_rows: int, num_steps: int, num_logprobs: int
    ) -> BurstResults:
        """On the current stream, so the next burst cannot overwrite the source."""
        wanted = self.results[:num_steps, :num_rows, :, : _result_width(num_logprobs)]
        return BurstResults(async_copy_to_np(wanted.transpose(0, 1).contiguous()))
