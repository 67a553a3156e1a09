"""A turn's output, put together on the host once the device has finished."""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists

from vllm_overlay.plan import TurnOutput
from vllm_overlay.worker.graphs.buffers import BurstResults


class FirstStep(NamedTuple):
    """The step that a burst follows."""

    output: AsyncModelRunnerOutput
    sent_early: Collection[str]  # requests whose token from it has already left


@dataclass(frozen=True)
class AsyncTurnOutput(AsyncModelRunnerOutput):
    """A segment's tokens on their way to the host, after those of the step before."""

    req_ids: list[str]
    num_drafts: np.ndarray  # [num_rows] verified in each step
    results: BurstResults
    started: torch.cuda.Event | None
    finished: torch.cuda.Event
    is_burst: bool
    first_step: FirstStep | None

    def get_kv_connector_output(self) -> None:
        return None

    def get_output(self) -> TurnOutput:
        self.finished.synchronize()
        results, req_ids = self.results, self.req_ids
        _, num_steps, decode_len = results.token_ids.shape
        is_real = results.token_ids >= 0  # [num_rows, num_steps, decode_len]
        sampled = _by_row(results.token_ids[is_real], is_real.sum(axis=(1, 2)))
        lens = is_real.sum(axis=2)  # [num_rows, num_steps]
        logprobs = _logprobs_of(results, is_real) if results.logprobs.size else None
        first_drafts = self.num_drafts.tolist()
        cudagraph_miss = split_outcome = step_seconds = opening_seconds = None
        transfers = None
        if self.started is not None:
            seconds = self.started.elapsed_time(self.finished) / 1000
            if self.is_burst:
                step_seconds = seconds / num_steps
            else:
                opening_seconds = seconds

        if self.first_step is not None:
            first = self.first_step.output.get_output()
            cudagraph_miss, split_outcome = first.cudagraph_miss, first.ubatch_outcome
            if not self.first_step.sent_early:  # Otherwise they left with that part.
                transfers = first.kv_connector_output
            if isinstance(first, TurnOutput):
                opening_seconds = first.opening_seconds
            first_rows = {req_id: row for row, req_id in enumerate(first.req_ids)}
            rows = [first_rows.pop(req_id) for req_id in req_ids]
            verified = first.num_verified_tokens_per_req or [0] * len(first.req_ids)
            counts = np.zeros(len(rows), np.intp)  # A row that had parked has none.
            for index, (req_id, row) in enumerate(zip(req_ids, rows)):
                if req_id not in self.first_step.sent_early:
                    sampled[index][:0] = first.sampled_token_ids[row]
                    counts[index] = len(first.sampled_token_ids[row])
                    first_drafts[index] = verified[row]
            lens = np.column_stack([counts, lens])
            if logprobs is not None:
                assert first.logprobs is not None
                logprobs = _with_first_step(logprobs, first.logprobs, rows, counts)
            # The rest are prompts that have not ended, or were sent early.
            req_ids = [*req_ids, *first_rows]
            sampled += [[] for _ in first_rows]

        step_lens = None
        if decode_len > 1:
            step_lens = _by_row(lens[lens > 0], np.count_nonzero(lens, axis=1))
        return TurnOutput(
            req_ids=req_ids,
            sampled_token_ids=sampled,
            logprobs=logprobs,
            kv_connector_output=transfers,
            cudagraph_miss=cudagraph_miss,
            ubatch_outcome=split_outcome,
            num_verified_tokens_per_req=first_drafts if step_lens else None,
            step_lens=step_lens,
            step_seconds=step_seconds,
            opening_seconds=opening_seconds,
        )


def _starts(counts: np.ndarray) -> list[int]:
    return [0, *np.cumsum(counts).tolist()]


def _by_row(values: np.ndarray, counts: np.ndarray) -> list[list[int]]:
    flat = values.tolist()
    return [flat[start:end] for start, end in pairwise(_starts(counts))]


def _logprobs_of(results: BurstResults, is_real: np.ndarray) -> LogprobsLists:
    return LogprobsLists(
        results.logprob_token_ids[is_real],
        results.logprobs[is_real],
        results.ranks[is_real],
        _starts(is_real.sum(axis=(1, 2))),
    )


def _with_first_step(
    later: LogprobsLists, first: LogprobsLists, rows: list[int], counts: np.ndarray
) -> LogprobsLists:
    """Put `counts[i]` entries of `first`'s row `rows[i]` before `later`'s row `i`."""
    *_, first_starts = first
    ids, values, ranks, later_starts = later
    assert later_starts is not None
    row, offset = np.nonzero(np.arange(counts.max()) < counts[:, None])
    source = np.take(first_starts, rows) if first_starts else np.array(rows)
    source, target = source[row] + offset, np.take(later_starts, row)
    width = ids.shape[1]  # A request that is not in the burst may have wanted more.
    return LogprobsLists(
        np.insert(ids, target, first.logprob_token_ids[source, :width], axis=0),
        np.insert(values, target, first.logprobs[source, :width], axis=0),
        np.insert(ranks, target, first.sampled_token_ranks[source]),
        np.add(later_starts, _starts(counts)).tolist(),
    )
