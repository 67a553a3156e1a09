"""A short real turn, run through the graphs and then on vLLM's own path.

Two requests arrive. A third arrives beside their first decode, and a burst follows, in
which the first crosses a block boundary and the last parks. Grammar masks hold vLLM's
run to the tokens that the graphs sampled, so that rounding cannot part the two.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_overlay.plan import Plan, SamplerKind, Segment, Turn
from vllm_overlay.worker.graphs.forward import max_ragged_tokens
from vllm_overlay.worker.graphs.step import StagedBatch
from vllm_overlay.worker.self_check.compare import MismatchError
from vllm_overlay.worker.self_check.requests import (
    Outline,
    largest_block,
    make_requests,
    on_clean_blocks,
    read_kv,
    read_states,
)
from vllm_overlay.worker.turn.run import TurnRunner

_BURST_STEPS = 4
_SHORT_PROMPTS = 5, 3


class Record(NamedTuple):
    """What one step left for one request, on the host."""

    inputs: dict[str, torch.Tensor]  # by name; integers, which no rounding touches
    hidden_states: torch.Tensor  # [query_len, hidden_size]
    drafts: torch.Tensor  # [num_drafts], for the next step
    kv: dict[str, torch.Tensor]  # by layer, [num_slots, width]
    states: dict[str, torch.Tensor]  # recurrent ones by name, [num_blocks, width]
    token_ids: list[int]  # sampled


Step = dict[str, Record]  # by request


class Trial:
    """The requests and their steps, cut down to what the engine has room for."""

    def __init__(self, turns: TurnRunner) -> None:
        self._turns, self._graphs, self._runner = (
            turns,
            turns.graphs,
            turns.graphs.runner,
        )
        self.requests = make_requests(self._runner, self._outline())
        self.parks = self.requests[-1].req_id if len(self.requests) > 1 else None

    def _outline(self) -> list[Outline]:
        runner, length = self._runner, self._graphs.buffers.decode_len
        num_rows = min(1 + len(_SHORT_PROMPTS), len(self._graphs.shapes))
        # The step before the burst and the drafts after it also need room.
        room = (runner.max_model_len - 2) // length - 2
        self.burst_steps = min(_BURST_STEPS, room)
        if self.burst_steps < 1:
            raise MismatchError(f"it needs a max_model_len of {3 * length + 2}")
        growth = (self.burst_steps + 2) * length
        # The first request's block ends in the burst's second step, or soon after.
        first = largest_block(runner) - 1 - length
        share = self._graphs.max_step_tokens // num_rows - self._graphs.draft_slots
        outlines = []
        for row, wanted in enumerate([first, *_SHORT_PROMPTS][:num_rows]):
            size = max(min(wanted, runner.max_model_len - growth), 2)
            params = SamplingParams(temperature=row % 2, seed=row, max_tokens=growth)
            num_cached = max(size - max(share, 1), 0)
            outlines.append(Outline(size, num_cached, size + growth, params))
        return outlines

    def _outputs(self) -> Iterator[SchedulerOutput]:
        """Each step, as the async scheduler would send it if all drafts were right."""
        length, computed = self._graphs.buffers.decode_len, dict[str, int]()
        *early, last = self.requests
        for arrivals in [*[early] * bool(early), [last], *[[]] * self.burst_steps]:
            output = SchedulerOutput.make_empty()
            output.num_spec_tokens_to_schedule = length - 1
            cached = output.scheduled_cached_reqs
            for req_id in computed:
                cached.req_ids.append(req_id)
                cached.new_block_ids.append(None)
                cached.num_computed_tokens.append(computed[req_id])
                output.num_scheduled_tokens[req_id] = length
                if length > 1:
                    output.scheduled_spec_decode_tokens[req_id] = [-1] * (length - 1)
                computed[req_id] += length
            for request in arrivals:
                if request.req_id == self.parks:  # Its prompt gives it one token.
                    request.outline.params.max_tokens = 2
                request.arrive_in(output)
                computed[request.req_id] = len(request.prompt)
            output.total_num_scheduled_tokens = sum(
                output.num_scheduled_tokens.values()
            )
            yield output

    def run_graphs(self, kind: SamplerKind) -> list[Step]:
        steps, max_tokens = [], max_ragged_tokens(self._runner)
        with on_clean_blocks(self._runner, self.requests):
            for output in self._outputs():
                is_burst = not output.scheduled_new_reqs
                if not is_burst and output.total_num_scheduled_tokens > max_tokens:
                    steps.append(self._run_as_vllm(output, None))
                    continue
                req_ids = list(output.num_scheduled_tokens)
                counts = [self.burst_steps if is_burst else 1] * len(req_ids)
                segment = Segment(req_ids, counts, kind, is_burst=is_burst)
                steps += self._run_turn(Turn.of(output, Plan((segment,))))
                if is_burst:
                    break
        return steps

    def run_vllm(self, leader: list[Step]) -> list[Step]:
        """There a parked row goes on, as it does in stock, and nothing reads it."""
        with on_clean_blocks(self._runner, self.requests):
            return list(map(self._run_as_vllm, self._outputs(), leader))

    def _run_turn(self, turn: Turn) -> list[Step]:
        steps, hidden_states = [], self._graphs.manager.hidden_states
        assert hidden_states is not None

        def observe(batch: StagedBatch) -> None:
            records = self._observe(batch.req_ids, batch.rows.query_lens, hidden_states)
            steps.append(records)

        output: Any
        [output] = self._turns.run_turn(turn, observe)
        torch.accelerator.synchronize()
        for req_id, by_step in zip(output.req_ids, output.results.token_ids):
            for records, token_ids in zip(steps, by_step):
                records[req_id].token_ids.extend(token_ids[token_ids >= 0].tolist())
        return steps

    def _run_as_vllm(self, output: SchedulerOutput, leader: Step | None) -> Step:
        runner = self._runner
        runner.execute_model(output)
        state = runner.execute_model_state
        assert state is not None
        assert state.hidden_states is not None
        batch, hidden_states = state.input_batch, state.hidden_states.clone()
        pending: Any = runner.sample_tokens(self._masks_for(leader) if leader else None)
        sampled = pending.get_output().sampled_token_ids
        records = self._observe(
            batch.req_ids, batch.num_scheduled_tokens, hidden_states
        )
        for req_id, token_ids in zip(batch.req_ids, sampled):
            records[req_id].token_ids.extend(token_ids)
            if leader:
                slot = runner.req_states.req_id_to_index[req_id]
                drafts = leader[req_id].drafts.to(runner.device)
                runner.req_states.draft_tokens[slot] = drafts
        return records

    def _masks_for(self, leader: Step) -> GrammarOutput:
        length, vocab_size = self._graphs.buffers.decode_len, self._runner.vocab_size
        masks = np.full((len(leader), length, cdiv(vocab_size, 32)), -1, np.int32)
        for rows, record in zip(masks.view(np.uint32), leader.values()):
            for mask, token_id in zip(rows, record.token_ids):
                mask[:] = 0
                mask[token_id // 32] = 1 << token_id % 32
        limits, invalid = [length - 1] * len(leader), [-1] * len(leader)
        return GrammarOutput(list(leader), np.concatenate(masks), limits, invalid)

    def _observe(
        self, req_ids: list[str], query_lens: np.ndarray, hidden_states: torch.Tensor
    ) -> Step:
        states, requests = self._runner.req_states, {r.req_id: r for r in self.requests}
        inputs = self._runner.input_buffers
        input_ids, positions, by_row = (
            tensor[: query_lens.sum()].cpu().split(query_lens.tolist())
            for tensor in (inputs.input_ids, inputs.positions, hidden_states)
        )
        seq_lens = inputs.seq_lens.cpu()
        return {
            req_id: Record(
                {
                    "input_ids": input_ids[row],
                    "positions": positions[row],
                    "seq_lens": seq_lens[row],
                },
                by_row[row],
                states.draft_tokens[states.req_id_to_index[req_id]].cpu(),
                read_kv(self._runner, requests[req_id]),
                read_states(self._runner, requests[req_id]),
                [],
            )
            for row, req_id in enumerate(req_ids)
        }
