"""Times the host and the device as turns go by, for `pacing.py` to choose from."""

import time

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.average import Average
from vllm_overlay.plan import Turn, TurnOutput
from vllm_overlay.scheduler.front_ends import FrontEnds
from vllm_overlay.scheduler.pacing import DeviceTimes, HostTimes, choose_pace
from vllm_overlay.scheduler.planning import Pace, ScheduledStep

# The time that fewer prompt tokens add is mostly fixed, and no guide to a longer one.
_MIN_PROMPT_TOKENS = 256


class Pacer:
    """One scheduler's measurements."""

    def __init__(self, shares_process: bool, decode_len: int) -> None:
        self.front_ends = FrontEnds()
        self._shares_process, self._decode_len = shares_process, decode_len
        self._engine, self._worker, self._front_end = Average(), Average(), Average()
        self._step_seconds, self._step_rows = 0.0, 1  # of the last burst
        self._prompt_token_seconds = 0.0
        self._busy_since: float | None = None

    def pace(self, step: ScheduledStep) -> Pace:
        times = self._engine.seconds, self._worker.seconds, self._front_end.seconds
        device = DeviceTimes(
            self._step_seconds,
            max(len(step.steps_left) / self._step_rows, 1),
            self._count_extra_tokens(step.num_tokens) * self._prompt_token_seconds,
        )
        return choose_pace(HostTimes(*times, self._shares_process), device)

    def _count_extra_tokens(self, num_tokens: int) -> int:
        return max(num_tokens - self._step_rows * self._decode_len, 0)

    def begin_settling(self) -> None:
        self._busy_since = time.perf_counter()

    def go_idle(self) -> None:
        """The wait for the next request is no part of a turn."""
        self._busy_since = None

    def end_planning(self, turn: Turn) -> None:
        front_end_seconds = self.front_ends.take_seconds()
        if turn.plan.segments and self._busy_since is not None:
            self._engine.add(time.perf_counter() - self._busy_since)
            self._front_end.add(front_end_seconds)
        self._busy_since = None

    def observe(self, turn: SchedulerOutput, output: TurnOutput) -> None:
        """Takes the workers' times from a turn's last output."""
        if not isinstance(turn, Turn):  # It is the part that was settled early.
            return
        if output.step_seconds:
            self._step_seconds = output.step_seconds
            self._step_rows = len(turn.plan.segments[-1].req_ids)
        tokens = self._count_extra_tokens(turn.total_num_scheduled_tokens)
        if output.opening_seconds and self._step_seconds and tokens:
            extra = max(output.opening_seconds - self._step_seconds, 0)
            self._prompt_token_seconds = extra / max(tokens, _MIN_PROMPT_TOKENS)
        if (seconds := output.worker_seconds) is not None:
            if turn.plan.reason:  # The device runs such prompts as they are launched.
                seconds = max(seconds - tokens * self._prompt_token_seconds, 0)
            self._worker.add(seconds)
