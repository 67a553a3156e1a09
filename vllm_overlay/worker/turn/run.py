"""A whole turn, in one function."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_overlay.plan import Segment, Turn
from vllm_overlay.worker.grammar.grammars import GrammarRows, Grammars, joined
from vllm_overlay.worker.graphs.step import StagedBatch, StepGraphs
from vllm_overlay.worker.turn.output import AsyncTurnOutput, FirstStep
from vllm_overlay.worker.turn.transfers import FirstOutput, end_first_step

# A turn stops at three things: an event that it is about to wait for, None before it
# takes the scheduler's grammar masks, and each segment's output.
TurnRun = Generator[torch.cuda.Event | AsyncModelRunnerOutput | None, Any, None]


class VllmStep(NamedTuple):
    """The two halves of vLLM's own step."""

    forward: Callable[[SchedulerOutput], object]
    sample: Callable[[GrammarOutput | None], Any]


class TurnRunner:
    """Launches a turn's work on the device. It waits there only for a grammar."""

    def __init__(self, vllm: VllmStep, graphs: StepGraphs, grammars: Grammars) -> None:
        self.graphs, self._vllm, self._grammars = graphs, vllm, grammars

    def run_turn(
        self, turn: Turn, after_step: Callable[[StagedBatch], None] | None = None
    ) -> TurnRun:
        output: AsyncModelRunnerOutput | None = None
        for segment in turn.plan.segments:
            if segment.sampler is None:
                self._vllm.forward(turn)
                output = FirstOutput(self._sample_as_vllm((yield None)))
                yield output
                continue
            batch = self._stage(turn, segment)  # The host's work, once a segment.
            grammar_rows = self._select_grammars(batch)
            started, transfers = self.mark_time(), None
            for step in range(batch.num_steps):
                batch.prepare.replay()
                self.graphs.replay_forward(batch.shape)
                yield from self._set_masks(grammar_rows)
                batch.sample.replay()
                if batch.draft:
                    batch.draft.replay()
                self._read_back(batch, grammar_rows)
                if step == 0 and output is None:
                    transfers = end_first_step(self.graphs.runner.kv_connector, turn)
                if after_step:
                    after_step(batch)
            first = FirstStep(output, turn.plan.early_req_ids) if output else None
            output = self._download(segment, batch, grammar_rows, started, first)
            if transfers:
                output = FirstOutput(output, transfers)
            yield output

    def _stage(self, turn: Turn, segment: Segment) -> StagedBatch:
        """The first segment's one write to the device also carries the new requests."""
        runner, is_first = self.graphs.runner, segment is turn.plan.segments[0]
        if is_first:
            runner.kv_connector.handle_preemptions(turn)
            runner.update_states(turn)
        batch = self.graphs.stage(segment, turn)
        if is_first:
            runner.write_states(turn)
            runner.kv_connector.pre_forward(turn)
        self.graphs.gather_block_tables(batch)
        return batch

    def _select_grammars(self, batch: StagedBatch) -> GrammarRows | None:
        if not (rows := self._grammars.select(batch.req_ids)):
            self.graphs.masks.clear()
        return rows

    def _set_masks(self, rows: GrammarRows | None) -> Iterator[torch.cuda.Event]:
        """The host matches the last step's tokens while the forward pass runs."""
        if rows:
            if readback := self._grammars.readback:
                yield readback.arrived
            self.graphs.masks.set(self._grammars.make_masks(rows), rows.rows)

    def _read_back(self, batch: StagedBatch, rows: GrammarRows | None) -> None:
        if rows:
            token_ids = self.graphs.buffers.step_token_ids[: len(batch.req_ids)]
            self._grammars.read_back(rows, token_ids)

    def mark_time(self, blocking: bool = False) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True, blocking=blocking)
        event.record(self.graphs.runner.main_stream)
        return event

    def _download(
        self,
        segment: Segment,
        batch: StagedBatch,
        rows: GrammarRows | None,
        started: torch.cuda.Event,
        first: FirstStep | None,
    ) -> AsyncModelRunnerOutput:
        results = self.graphs.buffers.download(
            len(batch.req_ids), batch.num_steps, segment.num_logprobs
        )
        output = AsyncTurnOutput(
            batch.req_ids,
            batch.rows.num_drafts,
            results,
            started,
            self.mark_time(blocking=True),
            segment.is_burst,
            first,
        )
        return self._grammars.matched(rows, output) if rows else output

    def _sample_as_vllm(self, masks: GrammarOutput | None) -> AsyncModelRunnerOutput:
        """`masks` are the scheduler's. Those of the workers' grammars join them."""
        grammars, state = self._grammars, self.graphs.runner.execute_model_state
        if not (rows := state and grammars.select(state.input_batch.req_ids)):
            return self._vllm.sample(masks)
        output = self._vllm.sample(joined(grammars.make_masks(rows), masks))
        token_ids = output.sampler_output.sampled_token_ids
        columns = torch.arange(token_ids.shape[1], device=token_ids.device)
        is_real = columns < output.num_sampled_tokens[:, None]
        grammars.read_back(rows, token_ids.where(is_real, -1))
        return grammars.matched(rows, output)
