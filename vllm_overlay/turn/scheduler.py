"""vLLM's async scheduler, with each scheduled step extended into a burst."""

import dataclasses
import math
import time
from collections.abc import Callable, Collection
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_overlay.grammar.handover import Handovers, can_hand_over
from vllm_overlay.log import logger
from vllm_overlay.step.eligibility import (
    Needs,
    choose_sampler,
    needs_of,
    why_prompts_are_stock,
)
from vllm_overlay.step.kinds import Capabilities, Sampling
from vllm_overlay.turn.acceptance import Acceptance
from vllm_overlay.turn.counting import CountingScheduler
from vllm_overlay.turn.kv_shortcuts import with_shortcuts
from vllm_overlay.turn.messages import Burst, Turn, TurnOutput
from vllm_overlay.turn.pacing import Average, choose_num_steps, count_free_steps

_OUTPUT_FIELDS = [field.name for field in dataclasses.fields(SchedulerOutput)]


class BurstScheduler(CountingScheduler, AsyncScheduler):
    def __init__(
        self,
        ask_workers: Callable[[], Capabilities],
        fixed_steps: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._ask_workers, self._capabilities = ask_workers, ask_workers()
        self._fixed_steps = fixed_steps
        self._needs: dict[str, Needs] = {}
        self.kv_cache_manager = with_shortcuts(self.kv_cache_manager)
        managers = self.kv_cache_manager.coordinator.single_type_managers
        self._block_unit = math.gcd(*(manager.block_size for manager in managers))
        self._num_groups = len(managers)
        self._decode_len = 1 + self.num_spec_tokens
        self._shares_process = (
            self.parallel_config.distributed_executor_backend == "uni"
        )
        self._handovers = Handovers(self._shares_process)
        # Of the turn being settled
        self._acceptance: Acceptance | None = None
        self._num_valid_tokens: dict[str, int] = {}

        self._step_seconds = self._worker_seconds = 0.0
        self._engine_time = Average()
        self._busy_since: float | None = None

    def add_request(self, request: Request) -> None:
        if request.request_id not in self.requests:
            self._needs[request.request_id] = needs_of(request)
            if can_hand_over(request):
                self._handovers.add(request)
        super().add_request(request)

    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        is_ready = super()._handle_blocked_waiting_request(request)
        if is_ready and can_hand_over(request):
            if self._handovers.is_compiling(request.request_id):
                return False  # Its step would hold up every other request.
            # From here on its grammar is the workers' to match and mask.
            request.structured_output_request = None
        return is_ready

    def _free_blocks(self, request: Request) -> None:
        super()._free_blocks(request)
        del self._needs[request.request_id]
        self._handovers.discard(request.request_id)

    # Planning

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        mid_prompt = [request.request_id for request in self._inflight_prefills]
        output = super().schedule(throttle_prefills)
        output.extension_data = self._handovers.take_unsent() or None
        if output.total_num_scheduled_tokens:
            prompt_ids = [new.req_id for new in output.scheduled_new_reqs]
            prompt_ids += [
                id_ for id_ in mid_prompt if id_ in output.num_scheduled_tokens
            ]
            output = self._plan_turn(output, prompt_ids)
            if self._busy_since is not None:
                self._engine_time.add(time.perf_counter() - self._busy_since)
        self._busy_since = None
        return output

    def _plan_turn(
        self, first: SchedulerOutput, prompt_ids: list[str]
    ) -> SchedulerOutput:
        """Extend the step that vLLM scheduled. `prompt_ids` have prompts in it."""
        self._capabilities = self._ask_workers()
        self.why_off = self._capabilities.why_none or ""
        scheduled = map(self.requests.__getitem__, first.num_scheduled_tokens)
        rows = [request for request in scheduled if not request.is_prefill_chunk]
        req_ids = [request.request_id for request in rows]
        choice = self._choose_sampler(req_ids) if rows else None
        opening: Sampling | str | None = choice if isinstance(choice, str) else None
        # Near max_model_len, or the end of its budget, vLLM cuts a row's drafts short.
        if (
            prompt_ids
            or first.total_num_scheduled_tokens < len(rows) * self._decode_len
        ):
            opening = self._choose_for_mixed(first, prompt_ids)
        reason = opening if isinstance(opening, str) else None
        if reason:
            logger.info_once(
                "vllm-overlay: some steps run on vLLM's own path: %s.", reason
            )

        early_ids = prompt_ids
        if is_split := isinstance(choice, str):
            rows, left_out = self._split(rows)
            early_ids = prompt_ids + left_out
            req_ids = [request.request_id for request in rows]
            choice = self._choose_sampler(req_ids) if rows else None

        burst, extra_steps = None, []
        if isinstance(choice, Sampling):
            num_steps = self._choose_num_steps(is_split)
            extra_steps = self._reserve_steps(first, rows, num_steps - 1)
            if opening is None:
                burst = Burst(req_ids, [steps + 1 for steps in extra_steps], choice)
            elif any(extra_steps):
                burst = Burst(req_ids, extra_steps, choice)
        if reason and not burst:
            self.count_turn(first, 0, reason)
            return first

        to_settle = dict(first.num_scheduled_tokens)
        for request, steps in zip(rows, extra_steps):
            num_tokens = steps * self._decode_len  # if all drafts are accepted
            request.num_computed_tokens += num_tokens
            request.num_in_flight_tokens += num_tokens
            request.num_output_placeholders += num_tokens
            request.num_output_placeholder_steps += steps
            to_settle[request.request_id] += num_tokens
        turn = Turn(
            **{name: getattr(first, name) for name in _OUTPUT_FIELDS},
            opening=opening,
            burst=burst,
            num_tokens_to_settle=to_settle,
        )
        self.count_turn(turn, max(extra_steps, default=0) + (not reason), reason)
        if burst:
            self._send_first_step_early(turn, early_ids)
        return turn

    def _choose_sampler(self, req_ids: Collection[str]) -> Sampling | str:
        needs = set(map(self._needs.__getitem__, req_ids))
        return choose_sampler(needs, len(req_ids), self._capabilities)

    def _split(self, rows: list[Request]) -> tuple[list[Request], list[str]]:
        """The rows that a graph can serve, and the ids of the others."""
        row_needs = [self._needs[row.request_id] for row in rows]
        served = {
            needs
            for needs in set(row_needs)
            if isinstance(choose_sampler({needs}, 1, self._capabilities), Sampling)
        }
        pairs = list(zip(rows, row_needs))
        return (
            [row for row, needs in pairs if needs in served],
            [row.request_id for row, needs in pairs if needs not in served],
        )

    def _choose_for_mixed(
        self, step: SchedulerOutput, prompt_ids: list[str]
    ) -> Sampling | str:
        return why_prompts_are_stock(
            map(self.requests.__getitem__, prompt_ids),
            step.total_num_scheduled_tokens,
            self._capabilities,
        ) or self._choose_sampler(step.num_scheduled_tokens)

    def _choose_num_steps(self, is_split: bool) -> int:
        if self._fixed_steps is not None:
            return self._fixed_steps
        if self._inflight_prefills:
            # Decoding beside the prompt's next chunk costs the device nothing.
            return 1
        times = self._engine_time.seconds, self._worker_seconds
        if is_split:  # Workers in other processes overlap with the scheduler.
            host_seconds = sum(times) if self._shares_process else max(times)
            return count_free_steps(self._step_seconds, host_seconds)
        return choose_num_steps(self._step_seconds, *times)

    def _reserve_steps(
        self, first: SchedulerOutput, rows: list[Request], wanted: int
    ) -> list[int]:
        """Allocate KV for up to `wanted` more steps. Returns how many each row runs.

        The first step is already placed, so a shortage of blocks shortens the burst,
        and never preempts a request or keeps one waiting.
        """
        if not wanted:
            return [0] * len(rows)
        max_model_len, block_unit = self.max_model_len, self._block_unit
        length, lookahead = self._decode_len, self.num_lookahead_tokens
        # Slots for drafts may go unused, so they leave each request its next block.
        spare_blocks = len(self.running) * self._num_groups if length > 1 else 0
        new_block_ids = {}
        extra_steps = []
        for request in rows:
            num_computed = request.num_computed_tokens
            max_len = request.num_prompt_tokens + request.max_tokens
            num_needed = max_len - request.num_tokens
            num_needed -= request.num_output_placeholder_steps
            num_possible = (max_model_len - 1 - num_computed) // length
            steps = max(min(wanted, num_needed, num_possible), 0)
            free_steps = -(num_computed + lookahead) % block_unit // length
            if steps > free_steps:
                blocks = self.kv_cache_manager.allocate_slots(
                    request,
                    steps * length,
                    num_lookahead_tokens=lookahead,
                    reserved_blocks=spare_blocks,
                )
                if blocks is None:
                    wanted = free_steps
                else:
                    new_block_ids[request.request_id] = blocks.get_block_ids()
            extra_steps.append(steps)
        if new_block_ids:
            self._add_blocks(first, new_block_ids)
        if max(extra_steps) > wanted:
            return [min(steps, wanted) for steps in extra_steps]
        return extra_steps

    def _add_blocks(
        self, output: SchedulerOutput, new_block_ids: dict[str, tuple[list[int], ...]]
    ) -> None:
        for new in output.scheduled_new_reqs:
            if more := new_block_ids.get(new.req_id):
                new.block_ids = _joined(new.block_ids, more)
        cached = output.scheduled_cached_reqs
        for index, more in enumerate(map(new_block_ids.get, cached.req_ids)):
            if more:
                cached.new_block_ids[index] = _joined(cached.new_block_ids[index], more)
        if to_zero := self._get_new_block_ids_to_zero():
            output.new_block_ids_to_zero = (
                output.new_block_ids_to_zero or []
            ) + to_zero

    def _send_first_step_early(self, turn: Turn, req_ids: list[str]) -> None:
        early = {
            req_id: turn.num_scheduled_tokens[req_id]
            for req_id in req_ids
            if not self.requests[req_id].is_prefill_chunk
        }
        if not early:
            return
        turn.early_part = SchedulerOutput.make_empty()
        turn.early_part.num_scheduled_tokens = early
        turn.early_part.total_num_scheduled_tokens = sum(early.values())
        for req_id, num_tokens in early.items():
            if drafts := turn.scheduled_spec_decode_tokens.get(req_id):
                turn.early_part.scheduled_spec_decode_tokens[req_id] = drafts
            turn.num_tokens_to_settle[req_id] -= num_tokens
            if not turn.num_tokens_to_settle[req_id]:
                del turn.num_tokens_to_settle[req_id]

    # Settling

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        start = time.perf_counter()
        if isinstance(scheduler_output, Turn):
            # vLLM drains in-flight and stale tokens by this, so it counts all steps.
            scheduler_output.num_scheduled_tokens = (
                scheduler_output.num_tokens_to_settle
            )
        if isinstance(output := model_runner_output, TurnOutput):
            self._step_seconds = output.step_seconds or self._step_seconds
            self._worker_seconds = output.worker_seconds or self._worker_seconds
            self._num_valid_tokens = output.num_valid_tokens
            self._handovers.mark_compiled(output.compiled)
            if output.step_lens:
                # vLLM would take all steps for one, so it is told of no drafts.
                scheduler_output.scheduled_spec_decode_tokens = {}
                detailed = self.spec_decode_metrics_level == "detailed"
                self._acceptance = Acceptance(output, self.num_spec_tokens, detailed)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._acceptance, self._num_valid_tokens = None, {}
        self._busy_since = start if self.running else None
        return outputs

    def make_stats(
        self,
        spec_decoding_stats: SpecDecodingStats | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> SchedulerStats | None:
        if self._acceptance and self._acceptance.stats.num_drafts:
            spec_decoding_stats = self._acceptance.stats
        return super().make_stats(spec_decoding_stats, *args, **kwargs)

    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        if request.resumable:  # Never in a burst, and it keeps books of its own.
            return super()._update_request_with_output(request, new_token_ids, is_stale)
        params = request.sampling_params
        assert params is not None
        num_left = min(
            request.max_tokens - request.num_output_tokens,
            self.max_model_len - request.num_tokens,
        )
        if request.request_id in self._num_valid_tokens:
            new_token_ids, stopped = self._take_valid(request, new_token_ids, is_stale)
        elif (
            len(new_token_ids) > num_left
            or params.eos_token_id in new_token_ids
            or not params.stop_token_ids_set.isdisjoint(new_token_ids)
            or params.repetition_detection is not None
        ):
            new_token_ids, stopped = super()._update_request_with_output(
                request, new_token_ids, is_stale
            )
        else:  # Only the last token can stop it.
            request.append_output_token_ids(new_token_ids)
            stopped = check_stop(request, self.max_model_len)

        num_steps = len(new_token_ids) if self._decode_len == 1 else 1
        if self._acceptance:
            num_steps = self._acceptance.count(request, len(new_token_ids))
        if is_stale:
            return new_token_ids, stopped

        # This gives back the slots of rejected drafts, and of the steps that a parked
        # row did not run. vLLM is about to publish blocks to the prefix cache by it.
        in_flight = request.num_output_placeholders = request.num_in_flight_tokens
        request.num_computed_tokens = request.num_tokens - 1 + in_flight
        request.num_output_placeholder_steps -= num_steps - 1  # vLLM took off the one.
        if request.num_output_placeholder_steps > in_flight and not stopped:
            raise RuntimeError(f"Request {request.request_id} parked without a stop.")
        return new_token_ids, stopped

    def _take_valid(
        self, request: Request, new_token_ids: list[int], is_stale: bool
    ) -> tuple[list[int], bool]:
        """An error in a grammar counts only if the request gets as far as that token.

        The tokens before it are sent, since the front end may find a stop string there.
        """
        num_valid = self._num_valid_tokens[request.request_id]
        valid = new_token_ids[: max(num_valid - request.num_output_tokens, 0)]
        meets_error = len(valid) < len(new_token_ids)
        valid, stopped = super()._update_request_with_output(request, valid, is_stale)
        if meets_error and not stopped:
            request.status = RequestStatus.FINISHED_ERROR
        return valid, stopped or meets_error


def _joined(
    block_ids: tuple[list[int], ...] | None, more: tuple[list[int], ...]
) -> tuple[list[int], ...]:
    return tuple(map(list.__add__, block_ids, more)) if block_ids else more
