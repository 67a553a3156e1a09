"""Per-request settings, at device addresses that a graph can hold.

vLLM keeps these in `UvaBackedTensor`s, whose device view moves at every admission.
"""

from typing import NamedTuple

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.triton_utils import tl, triton
from vllm.utils.math_utils import round_up
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample.bad_words import BadWordsState
from vllm.v1.worker.gpu.sample.logit_bias import LogitBiasState
from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

# A request with more parks on these alone, and the scheduler finds the other stops.
MAX_PARKING_IDS = 8


class Columns[Array: (np.ndarray, torch.Tensor)](NamedTuple):
    """Each is [max_num_reqs], by vLLM's request slot, unless it says otherwise."""

    parking_ids: Array  # [max_num_reqs, MAX_PARKING_IDS], padded with -1
    max_len: Array
    prompt_len: Array
    prefill_len: Array
    position_delta: Array
    seed: Array
    temperature: Array
    draft_temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    frequency_penalty: Array
    presence_penalty: Array
    num_allowed_token_ids: Array
    num_logit_bias: Array
    min_len: Array
    num_stop_token_ids: Array
    restore_when_all_masked: Array
    num_bad_words: Array


@triton.jit
def is_parking_id(parking_ids_ptr, slot, token, NUM_PARKING_IDS: tl.constexpr):
    ids = tl.load(
        parking_ids_ptr
        + slot[:, None] * NUM_PARKING_IDS
        + tl.arange(0, NUM_PARKING_IDS)[None, :]
    )
    return tl.max((ids == token[:, None]).to(tl.int32), axis=1) > 0


def get_processors(
    runner: GPUModelRunner,
) -> tuple[LogitBiasState, PenaltiesState, BadWordsState]:
    assert runner.sampler is not None
    bias, penalties, bad_words = runner.sampler.logits_processors
    assert isinstance(bias, LogitBiasState)
    assert isinstance(penalties, PenaltiesState)
    assert isinstance(bad_words, BadWordsState)
    return bias, penalties, bad_words


class SlotTable:
    """Copies the settings to the device.

    All columns share one buffer, which is written whole after any change.
    """

    def __init__(
        self, runner: GPUModelRunner, position_deltas: np.ndarray | None
    ) -> None:
        assert runner.sampler is not None
        self._states, self._runner = runner.req_states, runner
        sampling = runner.sampler.sampling_states
        bias, penalties, bad_words = get_processors(runner)
        zeros = np.zeros(runner.max_num_reqs, np.int32)
        self._np = Columns(
            parking_ids=np.full((len(zeros), MAX_PARKING_IDS), -1, np.int32),
            max_len=zeros.copy(),
            prompt_len=runner.req_states.prompt_len.np,
            prefill_len=runner.req_states.prefill_len.np,
            position_delta=zeros if position_deltas is None else position_deltas,
            seed=sampling.seeds.np,
            temperature=sampling.temperature.np,
            draft_temperature=sampling.draft_temperature.np,
            top_k=sampling.top_k.np,
            top_p=sampling.top_p.np,
            min_p=sampling.min_p.np,
            repetition_penalty=penalties.repetition_penalty.np,
            frequency_penalty=penalties.frequency_penalty.np,
            presence_penalty=penalties.presence_penalty.np,
            num_allowed_token_ids=bias.num_allowed_token_ids.np,
            num_logit_bias=bias.num_logit_bias.np,
            min_len=bias.min_lens.np,
            num_stop_token_ids=bias.num_stop_token_ids.np,
            restore_when_all_masked=bias.restore_when_all_masked.np,
            num_bad_words=bad_words.num_bad_words.np,
        )
        # Aligned, because Triton compiles a kernel anew for an unaligned pointer.
        starts = np.cumsum([0, *(round_up(column.nbytes, 16) for column in self._np)])
        self._spans = [
            slice(i, i + column.nbytes) for i, column in zip(starts, self._np)
        ]
        self.words = StagedWriteTensor(
            (1, int(starts[-1]) // 4), torch.int32, runner.device
        )
        self._buffer = self.words.gpu[0].view(torch.uint8)
        self.gpu: Columns[torch.Tensor] = Columns._make(
            self._buffer[span].view(torch.from_numpy(column).dtype).view(column.shape)
            for span, column in zip(self._spans, self._np)
        )
        self._is_stale = True
        self._staged_deltas = b""

    def add_requests(self, new_requests: list[NewRequestData]) -> None:
        """Call this after vLLM has admitted them."""
        for new in new_requests:
            assert new.sampling_params is not None
            slot = self._states.req_id_to_index[new.req_id]
            max_len = min(self._states.max_seq_len[slot], self._runner.max_model_len)
            self._add_request(slot, new.sampling_params, max_len)

    def _add_request(self, slot: int, params: SamplingParams, max_len: int) -> None:
        # These must be stops in `check_stop` too: a parked row never runs again.
        stops = [] if params.eos_token_id is None else [params.eos_token_id]
        stops += [id_ for id_ in sorted(params.stop_token_ids_set) if 0 <= id_ < 2**31]
        self._np.parking_ids[slot] = (stops + [-1] * MAX_PARKING_IDS)[:MAX_PARKING_IDS]
        self._np.max_len[slot] = max_len
        self._is_stale = True

    def stage(self) -> None:
        # Video pruning rewrites a request's delta in each step that holds its media.
        deltas = self._np.position_delta.tobytes()
        if self._is_stale or deltas != self._staged_deltas:
            packed = np.empty(len(self._buffer), np.uint8)
            for span, column in zip(self._spans, self._np):
                packed[span] = column.reshape(-1).view(np.uint8)
            self.words.stage_write(0, 0, packed.view(np.int32))
            self._is_stale, self._staged_deltas = False, deltas
