"""Bursts beside a KV connector."""

from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from vllm_overlay.plan import Turn
from vllm_overlay.scheduler.burst import BurstScheduler


class ConnectedScheduler(BurstScheduler):
    """Shows the connector each turn as vLLM's one step, with the whole turn's blocks.

    It needs those to follow each request's block table, and to finish saving a block
    before a burst overwrites it. It saves no parked position, because it saves only
    tokens that are settled, and a row parks on a token that ends its request.
    """

    _block_state: Any = None  # of the step being scheduled

    def _build_kv_connector_meta(self, connector: Any, step: SchedulerOutput) -> Any:
        """Put off until the burst has its blocks."""
        self._block_state = step.kv_connector_block_state

    def schedule(self, throttle_prefills: bool = False) -> Turn:
        turn = super().schedule(throttle_prefills)
        assert self.connector is not None
        num_tokens = dict(turn.num_scheduled_tokens)
        for req_id, steps in turn.plan.later_steps().items():
            num_tokens[req_id] += steps * (1 + self.num_spec_tokens)
        # A connector expects the requests as they were before the step.
        self._advance(num_tokens, -1)
        turn.kv_connector_block_state = self._block_state
        turn.kv_connector_metadata = self.connector.build_connector_meta(turn)
        turn.kv_connector_block_state = None  # It must not reach the workers.
        self._advance(num_tokens, 1)
        return turn

    def _advance(self, num_tokens: dict[str, int], direction: int) -> None:
        for req_id, count in num_tokens.items():
            request = self.requests[req_id]
            request.num_computed_tokens += direction * count
            request.num_in_flight_tokens += direction * count

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if self.defer_block_free and not isinstance(scheduler_output, Turn):
            # vLLM counts each output as a batch whose blocks are written no more. This
            # is only the early part of a turn, and its burst is still running.
            self.processed_step_seq -= 1
        return super().update_from_output(scheduler_output, model_runner_output)
