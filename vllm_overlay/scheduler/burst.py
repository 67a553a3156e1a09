"""vLLM's async scheduler, with each scheduled step extended into a turn."""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_overlay.log import logger
from vllm_overlay.plan import Capabilities, Plan, Turn, TurnOutput
from vllm_overlay.reasons import reason_named
from vllm_overlay.scheduler.acceptance import Acceptance
from vllm_overlay.scheduler.counting import CountingScheduler
from vllm_overlay.scheduler.handovers import Handovers
from vllm_overlay.scheduler.pacer import Pacer
from vllm_overlay.scheduler.planning import Pace, ScheduledStep, plan_turn
from vllm_overlay.scheduler.ranks import agree
from vllm_overlay.scheduler.reserving import SlotReserver
from vllm_overlay.support import (
    SamplerOrReason,
    can_hand_over,
    each_rank_schedules,
    has_media,
    least_sampler,
)


class BurstScheduler(CountingScheduler, AsyncScheduler):
    """Plans each turn from vLLM's step, and keeps vLLM's books right for all of it."""

    def __init__(
        self,
        ask_workers: Callable[[], Capabilities],
        fixed_steps: int | None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._ask_workers, self._fixed_steps = ask_workers, fixed_steps
        self._least_samplers: dict[str, SamplerOrReason] = {}
        self._decode_len = 1 + self.num_spec_tokens
        self.kv_cache_manager.skip_idle_calls()
        self._reserver = SlotReserver(
            self.kv_cache_manager, self._decode_len, self.num_lookahead_tokens
        )
        self._has_peers = each_rank_schedules(self.vllm_config)
        self._shares_process = self._has_peers or (
            self.parallel_config.distributed_executor_backend == "uni"
        )
        self._handovers = Handovers(self._shares_process)
        self._pacer = Pacer(self._shares_process, self._decode_len)
        # Of the turn being settled
        self._acceptance: Acceptance | None = None
        self._num_valid_tokens: dict[str, int] = {}

    def add_request(self, request: Request) -> None:
        if request.request_id not in self.requests:
            self._least_samplers[request.request_id] = least_sampler(request)
            if can_hand_over(request):
                self._handovers.add(request)
        self._pacer.front_ends.meet(request.client_index)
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
        del self._least_samplers[request.request_id]
        self._handovers.discard(request.request_id)

    # Planning

    def schedule(self, throttle_prefills: bool = False) -> Turn:
        mid_prompt = {request.request_id for request in self._inflight_prefills}
        step, plan = super().schedule(throttle_prefills), Plan()
        if step.total_num_scheduled_tokens:
            plan = self._plan(step, self._describe(step, mid_prompt))
        turn = Turn.of(step, plan, self._handovers.take_unsent())
        self._pacer.end_planning(turn)
        return turn

    def _describe(self, step: SchedulerOutput, mid_prompt: set[str]) -> ScheduledStep:
        scheduled, length = step.num_scheduled_tokens, self._decode_len
        prompt_ids = [new.req_id for new in step.scheduled_new_reqs]
        if mid_prompt:  # In the step's order: a set's differs from rank to rank.
            prompt_ids += filter(mid_prompt.__contains__, scheduled)
        last_position, steps_left = self.max_model_len - 1, {}
        for request in map(self.requests.__getitem__, scheduled):
            if not request.is_prefill_chunk:
                needed = request.num_prompt_tokens + request.max_tokens
                needed -= request.num_tokens + request.num_output_placeholder_steps
                possible = (last_position - request.num_computed_tokens) // length
                steps_left[request.request_id] = max(min(needed, possible), 0)
        num_tokens = step.total_num_scheduled_tokens
        prompts = [self.requests[req_id] for req_id in prompt_ids]
        return ScheduledStep(
            scheduled.keys(),
            self._least_samplers,
            steps_left,
            prompt_ids,
            num_tokens,
            # Near max_model_len, or the end of its budget, vLLM cuts a row's drafts.
            is_plain_decode=not prompt_ids and num_tokens >= len(steps_left) * length,
            wants_prompt_logprobs=not all(
                p and p.prompt_logprobs is None and p.prompt_logprob_token_ids is None
                for p in (request.sampling_params for request in prompts)
            ),
            has_media=any(map(has_media, prompts)),
        )

    def _plan(self, step: SchedulerOutput, facts: ScheduledStep) -> Plan:
        """A shortage of KV blocks shortens the burst."""
        capabilities, pace = self._ask_workers(), self._pace(facts)
        if self._has_peers:
            capabilities, pace = agree(capabilities, pace)
        self.why_off = capabilities.why_none or ""
        plan = plan_turn(facts, capabilities, pace)
        later = plan.later_steps()
        if wanted := max(later.values(), default=0):
            rows = zip(map(self.requests.__getitem__, later), later.values())
            granted = self._reserver.reserve(step, rows, wanted, len(self.running))
            if to_zero := self._get_new_block_ids_to_zero():
                earlier = step.new_block_ids_to_zero or []
                step.new_block_ids_to_zero = earlier + to_zero
            if granted < wanted:
                plan = plan_turn(facts, capabilities, Pace(granted + 1, granted + 1))
                later = plan.later_steps()
            self._count_in_flight(later)
        if plan.early_req_ids:
            step.early_part = _part_of(step, plan.early_req_ids)
        if plan.reason:
            logger.info_once(
                "vllm-overlay: some steps run on vLLM's own path: %s",
                reason_named(plan.reason).explain(),
            )
        self.count_turn(max(later.values(), default=0) + (not plan.reason))
        return plan

    def _pace(self, facts: ScheduledStep) -> Pace:
        if self._fixed_steps is not None:
            return Pace(self._fixed_steps, self._fixed_steps)
        if self._inflight_prefills:
            # Decoding beside the prompt's next chunk costs the device nothing.
            return Pace(1, 1)
        return self._pacer.pace(facts)

    def _count_in_flight(self, later_steps: dict[str, int]) -> None:
        for req_id, steps in later_steps.items():
            request = self.requests[req_id]
            num_tokens = steps * self._decode_len  # if all drafts are accepted
            request.num_computed_tokens += num_tokens
            request.num_in_flight_tokens += num_tokens
            request.num_output_placeholders += num_tokens
            request.num_output_placeholder_steps += steps

    # Settling

    def _tokens_to_settle(self, turn: Turn) -> dict[str, int]:
        """What each request computed in all steps, less what was settled early."""
        tokens, length = dict(turn.num_scheduled_tokens), self._decode_len
        for req_id in turn.plan.early_req_ids:
            del tokens[req_id]
        for req_id, steps in turn.plan.later_steps().items():
            if steps:
                tokens[req_id] = tokens.get(req_id, 0) + steps * length
        return tokens

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        self._pacer.begin_settling()
        if isinstance(turn := scheduler_output, Turn):
            if turn.plan.reason:
                self.count_stock_step(turn.plan.reason, model_runner_output)
            # vLLM drains in-flight and stale tokens by this, so it counts all steps.
            turn.num_scheduled_tokens = self._tokens_to_settle(turn)
        if isinstance(output := model_runner_output, TurnOutput):
            self._pacer.observe(scheduler_output, output)
            self._num_valid_tokens = output.num_valid_tokens
            self._handovers.mark_compiled(output.compiled)
            if output.step_lens:
                # vLLM would take all steps for one, so it is told of no drafts.
                scheduler_output.scheduled_spec_decode_tokens = {}
                detailed = self.spec_decode_metrics_level == "detailed"
                self._acceptance = Acceptance(output, self.num_spec_tokens, detailed)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        self._acceptance, self._num_valid_tokens = None, {}
        if not self.running:
            self._pacer.go_idle()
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


def _part_of(step: SchedulerOutput, req_ids: tuple[str, ...]) -> SchedulerOutput:
    part, drafts = SchedulerOutput.make_empty(), step.scheduled_spec_decode_tokens
    part.num_scheduled_tokens = {id_: step.num_scheduled_tokens[id_] for id_ in req_ids}
    part.total_num_scheduled_tokens = sum(part.num_scheduled_tokens.values())
    part.scheduled_spec_decode_tokens = {
        id_: drafts[id_] for id_ in req_ids if drafts.get(id_)
    }
    return part
