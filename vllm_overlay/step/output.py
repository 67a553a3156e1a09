"""A turn's output, put together on the host once the device has finished."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from vllm_overlay.step.buffers import BurstResults
from vllm_overlay.turn.messages import TurnOutput


class Opening(NamedTuple):
    """The step that a burst follows."""

    output: AsyncModelRunnerOutput
    sent_early: Collection[str]  # requests whose token from it has already left


@dataclass(frozen=True)
class AsyncTurnOutput(AsyncModelRunnerOutput):
    req_ids: list[str]
    num_drafts: np.ndarray  # [num_rows] verified in each step
    results: BurstResults
    started: torch.cuda.Event | None  # Only bursts are timed.
    finished: torch.cuda.Event
    worker_seconds: float
    opening: Opening | None

    def get_kv_connector_output(self) -> None:
        return None

    def get_output(self) -> TurnOutput:
        self.finished.synchronize()
        results, req_ids = self.results, self.req_ids
        _, num_steps, decode_len = results.token_ids.shape
        is_real = results.token_ids >= 0  # [num_rows, num_steps, decode_len]
        sampled = _by_row(results.token_ids[is_real], is_real.sum(axis=(1, 2)))
        logprobs = []
        if results.logprobs.size:
            logprobs = [results.logprob_token_ids, results.logprobs, results.ranks]
        first_drafts = self.num_drafts.tolist()
        cudagraph_miss = split_outcome = None

        if self.opening is not None:
            first = self.opening.output.get_output()
            cudagraph_miss, split_outcome = first.cudagraph_miss, first.extension_data
            first_rows = {req_id: row for row, req_id in enumerate(first.req_ids)}
            rows = [first_rows.pop(req_id) for req_id in req_ids]
            verified = first.num_verified_tokens_per_req or [0] * len(first.req_ids)
            counts = np.zeros((len(rows), 1, 1), np.intp)
            for index, (req_id, row) in enumerate(zip(req_ids, rows)):
                if req_id not in self.opening.sent_early:
                    sampled[index][:0] = first.sampled_token_ids[row]
                    counts[index] = len(first.sampled_token_ids[row])
                    first_drafts[index] = verified[row]
            is_real = np.hstack([np.arange(decode_len) < counts, is_real])
            logprobs = logprobs and _with_first_step(first, rows, logprobs)
            # The rest are prompts that have not ended, or were sent early.
            req_ids = [*req_ids, *first_rows]
            sampled += [[] for _ in first_rows]

        step_lens = None
        if decode_len > 1:
            lens = is_real.sum(axis=2)
            step_lens = _by_row(lens[lens > 0], np.count_nonzero(lens, axis=1))
        step_seconds = None
        if self.started is not None:
            step_seconds = self.started.elapsed_time(self.finished) / 1000 / num_steps
        return TurnOutput(
            req_ids=req_ids,
            sampled_token_ids=sampled,
            logprobs=_flattened(logprobs, is_real) if logprobs else None,
            cudagraph_miss=cudagraph_miss,
            extension_data=split_outcome,
            num_verified_tokens_per_req=first_drafts if step_lens else None,
            step_lens=step_lens,
            step_seconds=step_seconds,
            worker_seconds=self.worker_seconds,
        )


def _starts(counts: np.ndarray) -> list[int]:
    return [0, *np.cumsum(counts).tolist()]


def _by_row(values: np.ndarray, counts: np.ndarray) -> list[list[int]]:
    flat = values.tolist()
    return [flat[start:end] for start, end in pairwise(_starts(counts))]


def _with_first_step(
    first: ModelRunnerOutput, rows: list[int], later: list[np.ndarray]
) -> list[np.ndarray]:
    assert first.logprobs is not None
    ids, values, ranks, starts = first.logprobs
    # An unfinished prompt may have made the first step wider.
    _, _, decode_len, width = later[0].shape
    row_starts = np.take(starts, rows) if starts else np.array(rows)
    at = np.minimum(row_starts[:, None, None] + np.arange(decode_len), len(ids) - 1)
    columns = ids[at, :width], values[at, :width], ranks[at]
    return [np.hstack(pair) for pair in zip(columns, later)]


def _flattened(logprobs: list[np.ndarray], is_real: np.ndarray) -> LogprobsLists:
    ids, values, ranks = (column[is_real] for column in logprobs)
    return LogprobsLists(ids, values, ranks, _starts(is_real.sum(axis=(1, 2))))
