"""A worker's grammars. After each step it reads back the tokens, for the next masks."""

import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.states import RequestState

from vllm_overlay.plan import Turn, TurnOutput
from vllm_overlay.support import each_rank_schedules
from vllm_overlay.worker.grammar.batch_matcher import BatchMatcher
from vllm_overlay.worker.grammar.compiler import Compiler
from vllm_overlay.worker.grammar.matcher import Phase, RequestMatcher
from vllm_overlay.worker.grammar.ranks import from_all_ranks

_MAX_THREADS = 8


class GrammarRows(NamedTuple):
    """The rows of a batch that have a grammar."""

    matchers: list[RequestMatcher]
    rows: dict[str, int]  # in the same order
    slots: list[int]

    def failures(self) -> dict[str, int]:
        """How many output tokens stand, for each request whose matcher has failed."""
        return {m.req_id: m.num_valid for m in self.matchers if m.phase is Phase.FAILED}

    def share_failures(self) -> None:
        """A rank whose matcher failed has sampled with no mask since.

        That spoils the later tokens on every rank, so all take the earliest failure as
        their own. Under an external launcher their requests' ids differ.
        """
        rows = enumerate(self.matchers)
        failures = [(row, m.num_valid) for row, m in rows if m.phase is Phase.FAILED]
        for row, num_valid in from_all_ranks(failures):
            matcher = self.matchers[row]
            if matcher.phase is not Phase.FAILED or num_valid < matcher.num_valid:
                offset = num_valid - len(matcher.output_ids)
                matcher.fail("it failed on another rank", offset)


class Readback:
    """One step's tokens and the drafts after them, on their way to the host."""

    def __init__(
        self,
        batch_matcher: BatchMatcher,
        batch: GrammarRows,
        token_ids: torch.Tensor,  # [num_rows, decode_len] or [num_rows, 1], or -1
        drafts: torch.Tensor,  # [max_num_reqs, num_drafts]
    ) -> None:
        self._batch_matcher, self._batch = batch_matcher, batch
        self._token_ids = async_copy_to_np(token_ids)
        self._drafts = async_copy_to_np(drafts) if drafts.numel() else None
        self.arrived = torch.cuda.Event(blocking=True)
        self.arrived.record()
        # The next step needs it matched, and so may an output, in another thread.
        self._lock, self._is_matched = threading.Lock(), False

    def match(self) -> None:
        with self._lock:
            if not self._is_matched:
                self.arrived.synchronize()
                self._match()
                self._is_matched = True

    def _match(self) -> None:
        matchers, rows, slots = self._batch
        token_ids = self._token_ids[list(rows.values())]
        new_ids = token_ids.tolist()
        for index in np.flatnonzero(token_ids[:, -1] < 0).tolist():
            del new_ids[index][new_ids[index].index(-1) :]
        for matcher, ids in zip(matchers, new_ids):
            matcher.new_ids = ids
        self._batch_matcher.advance(matchers)
        if self._drafts is not None:
            for matcher, drafts in zip(matchers, self._drafts[slots].tolist()):
                if matcher.new_ids:  # Otherwise it keeps the drafts that it has.
                    matcher.drafts = drafts

    def amendments(self) -> dict[str, Any]:
        self.match()
        failures = self._batch.failures()
        return {"num_valid_tokens": failures} if failures else {}


@dataclasses.dataclass(frozen=True)
class AmendedOutput(AsyncModelRunnerOutput):
    """Any step's output, with those fields of a `TurnOutput` that concern grammars."""

    output: AsyncModelRunnerOutput | ModelRunnerOutput
    amendments: Callable[[], dict[str, Any]]

    def get_kv_connector_output(self) -> None:
        return None

    def get_output(self) -> ModelRunnerOutput:
        output = self.output
        if isinstance(output, AsyncModelRunnerOutput):
            output = output.get_output()
        if amendments := self.amendments():
            names = (field.name for field in dataclasses.fields(output))
            fields = {name: getattr(output, name) for name in names}
            return TurnOutput(**fields | amendments)
        return output


class Grammars:
    """Follows each request through its grammar, and has the masks for its next step."""

    def __init__(self, config: VllmConfig, states: RequestState) -> None:
        self._states, self._each_rank_schedules = states, each_rank_schedules(config)
        self._manager = StructuredOutputManager(config)
        num_cpus = len(os.sched_getaffinity(0)) // config.parallel_config.world_size
        num_threads = min(max(num_cpus, 1), _MAX_THREADS)
        self._compiler = Compiler(self._manager, num_threads)
        self._batch_matcher = BatchMatcher(self._manager, num_threads)
        self._matchers: dict[str, RequestMatcher] = {}
        self._admitted: list[tuple[RequestMatcher, NewRequestData]] = []
        self.readback: Readback | None = None  # of the last step with a grammar

    def shutdown(self) -> None:
        self._compiler.shutdown()
        self._batch_matcher.shutdown()
        self._manager.clear_backend()

    def update_requests(self, output: SchedulerOutput) -> None:
        for req_id in output.finished_req_ids:
            if matcher := self._matchers.pop(req_id, None):
                self._compiler.forget(matcher.ticket)
        for handover in output.handovers if isinstance(output, Turn) else ():
            if not handover.is_shared:
                self._compiler.start(handover)
            self._matchers[handover.ticket.req_id] = RequestMatcher(
                handover, self._manager
            )
        for new in output.scheduled_new_reqs:
            if new.req_id in self._matchers:
                self._admitted.append((self._matchers[new.req_id], new))
        if not self._matchers:
            self.readback = None

    def select(self, req_ids: list[str]) -> GrammarRows | None:
        if not (matchers := self._matchers):
            return None
        rows = {id_: row for row, id_ in enumerate(req_ids) if id_ in matchers}
        slots = [self._states.req_id_to_index[req_id] for req_id in rows]
        return (
            GrammarRows([matchers[id_] for id_ in rows], rows, slots) if rows else None
        )

    def make_masks(self, batch: GrammarRows) -> GrammarOutput:
        """This waits for the tokens of the step before."""
        if self.readback is not None:
            self.readback.match()
        while self._admitted:
            RequestMatcher.admit(*self._admitted.pop())
        return self._batch_matcher.fill(batch.matchers)

    def read_back(self, batch: GrammarRows, token_ids: torch.Tensor) -> None:
        """Call this after each step that took masks, once it has drafted."""
        drafts = self._states.draft_tokens
        self.readback = Readback(self._batch_matcher, batch, token_ids, drafts)

    def matched(
        self, batch: GrammarRows, output: AsyncModelRunnerOutput
    ) -> AmendedOutput:
        """No token leaves the worker before its matcher has accepted it."""
        readback = self.readback
        assert readback is not None
        batch.share_failures()

        def amendments() -> dict[str, Any]:
            if self._each_rank_schedules:  # So all must hear of the last step's too.
                readback.match()
                batch.share_failures()
            return readback.amendments()

        return AmendedOutput(output, amendments)

    def with_compiled(self, output: Any) -> Any:
        """Call this on each batch's last output, which then frees requests to run."""
        if output is not None and (compiled := self._compiler.take_compiled()):
            return AmendedOutput(output, lambda: {"compiled": compiled})
        return output


def joined(ours: GrammarOutput, other: GrammarOutput | None) -> GrammarOutput | None:
    """With the scheduler's masks, for the requests that it keeps."""
    if other is None or not ours.structured_output_request_ids:
        return ours if ours.structured_output_request_ids else other
    return GrammarOutput(
        ours.structured_output_request_ids + other.structured_output_request_ids,
        np.concatenate([ours.grammar_bitmask, other.grammar_bitmask]),
        [*(ours.num_acceptable_drafts or ()), *(other.num_acceptable_drafts or ())],
        [*(ours.invalid_draft_ids or ()), *(other.invalid_draft_ids or ())],
    )
