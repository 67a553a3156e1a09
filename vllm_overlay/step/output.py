"""A turn's output, put together on the host once the device has finished."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, ModelRunnerOutput

from vllm_overlay.step.buffers import BurstResults
from vllm_overlay.turn.messages import TurnOutput


@dataclass(frozen=True)
class AsyncTurnOutput(AsyncModelRunnerOutput):
    req_ids: list[str]
    results: BurstResults
    started: torch.cuda.Event | None  # Only bursts are timed.
    finished: torch.cuda.Event
    worker_seconds: float
    prompt_step: AsyncModelRunnerOutput | None  # the step that the burst follows
    sent_early: Collection[str]  # requests whose token from that step has already left

    def get_kv_connector_output(self) -> None:
        return None

    def get_output(self) -> TurnOutput:
        self.finished.synchronize()
        results, token_ids = self.results, self.results.token_ids
        sampled: list[list[int]] = token_ids.tolist()
        for row in np.flatnonzero(token_ids[:, -1] < 0).tolist():
            del sampled[row][sampled[row].index(-1) :]

        logprobs = None
        if results.logprobs.size:
            logprobs = [results.logprob_token_ids, results.logprobs, results.ranks]
        starts = np.zeros(len(sampled), np.intp)  # of each row's unsent logprobs

        req_ids, cudagraph_miss = self.req_ids, None
        if self.prompt_step is not None:
            first = self.prompt_step.get_output()
            cudagraph_miss = first.cudagraph_miss
            first_rows = {req_id: row for row, req_id in enumerate(first.req_ids)}
            rows = [first_rows.pop(req_id) for req_id in req_ids]
            for index, (req_id, row) in enumerate(zip(req_ids, rows)):
                if req_id in self.sent_early:
                    starts[index] = 1
                else:
                    sampled[index][:0] = first.sampled_token_ids[row]
            if logprobs is not None:
                logprobs = _with_first_step(first, rows, logprobs)
            # What is left are prompts that have not ended.
            req_ids = [*req_ids, *first_rows]
            sampled += [[] for _ in first_rows]

        step_seconds = None
        if self.started is not None:
            milliseconds = self.started.elapsed_time(self.finished)
            step_seconds = milliseconds / 1000 / token_ids.shape[1]
        return TurnOutput(
            req_ids=req_ids,
            sampled_token_ids=sampled,
            logprobs=_flattened(logprobs, starts) if logprobs else None,
            cudagraph_miss=cudagraph_miss,
            step_seconds=step_seconds,
            worker_seconds=self.worker_seconds,
        )


def _with_first_step(
    first: ModelRunnerOutput, rows: list[int], later: list[np.ndarray]
) -> list[np.ndarray]:
    assert first.logprobs is not None
    # An unfinished prompt may have made the first step wider.
    width = later[0].shape[2]
    ids, values, ranks, _ = first.logprobs
    columns = ids[rows, None, :width], values[rows, None, :width], ranks[rows, None]
    return [np.concatenate(pair, axis=1) for pair in zip(columns, later)]


def _flattened(logprobs: list[np.ndarray], starts: np.ndarray) -> LogprobsLists:
    ids, values, ranks = logprobs
    num_rows, num_steps, width = ids.shape
    return LogprobsLists(
        ids.reshape(-1, width),
        values.reshape(-1, width),
        ranks.reshape(-1),
        (np.arange(num_rows) * num_steps + starts).tolist(),
    )
