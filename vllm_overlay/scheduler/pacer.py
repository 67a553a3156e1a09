"""Times the host and the device as turns go by, for `pacing.py` to choose from."""

import time
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.average import Average
from vllm_overlay.plan import Turn, TurnOutput
from vllm_overlay.scheduler.front_ends import FrontEnds
from vllm_overlay.scheduler.pacing import DeviceTimes, HostTimes, choose_pace
from vllm_overlay.scheduler.planning import Pace, ScheduledStep

# The time that fewer prompt tokens add is mostly fixed, and no guide to a longer one.
_MIN_PROMPT_TOKENS = 256
_MAX_SLOWDOWN = 1.05  # of the device, from one burst with a grammar to the next


class _Burst(NamedTuple):
    num_rows: int
    step_seconds: float

    def bound(self, num_rows: int) -> float:
        """A step's time grows with its rows, but less than in proportion."""
        return self.step_seconds * max(num_rows / self.num_rows, 1)


class Pacer:
    """One scheduler's measurements."""

    def __init__(self, shares_process: bool, decode_len: int) -> None:
        self.front_ends = FrontEnds()
        self._shares_process, self._decode_len = shares_process, decode_len
        self._engine, self._worker = Average(), Average()
        self._front_end, self._turn = Average(), Average()
        # With a grammar: the host's time in a step, and the device's with its waits.
        self._masks, self._masked_step = Average(), Average()
        self._last = _Burst(1, 0.0)
        self._by_size: dict[int, _Burst] = {}  # the last in each power of two
        self._prompt_token_seconds = 0.0
        self._busy_since: float | None = None
        self._planned_at = 0.0

    def pace(self, step: ScheduledStep) -> Pace:
        return choose_pace(self.host_times(), self.device_times(step))

    def host_times(self) -> HostTimes:
        return HostTimes(
            self._engine.seconds,
            self._worker.seconds,
            self._front_end.seconds,
            self._masks.seconds,
            self._shares_process,
            self._turn.seconds,
        )

    def device_times(self, step: ScheduledStep) -> DeviceTimes:
        bounds = (burst.bound(len(step.steps_left)) for burst in self._by_size.values())
        return DeviceTimes(
            self._last.step_seconds,
            max(min(bounds, default=0), self._masked_step.seconds),
            self._count_extra_tokens(step.num_tokens) * self._prompt_token_seconds,
        )

    def _count_extra_tokens(self, num_tokens: int) -> int:
        return max(num_tokens - self._last.num_rows * self._decode_len, 0)

    def begin_settling(self) -> None:
        self._busy_since = time.perf_counter()

    def go_idle(self) -> None:
        """The wait for the next request is no part of a turn."""
        self._busy_since = None

    def end_planning(self, turn: Turn) -> None:
        now, front_end_seconds = time.perf_counter(), self.front_ends.take_seconds()
        if turn.plan.segments and self._busy_since is not None:
            self._engine.add(now - self._busy_since)
            self._front_end.add(front_end_seconds)
            self._turn.add(now - self._planned_at)
        self._busy_since, self._planned_at = None, now

    def observe(self, turn: SchedulerOutput, output: TurnOutput) -> None:
        """Takes the workers' times from a turn's last output."""
        if not isinstance(turn, Turn):  # It is the part that was settled early.
            return
        if output.step_seconds:
            num_rows = len(turn.plan.segments[-1].req_ids)
            self._observe_burst(num_rows, output.step_seconds, output.mask_seconds)
        tokens = self._count_extra_tokens(turn.total_num_scheduled_tokens)
        if output.opening_seconds and self._last.step_seconds and tokens:
            extra = max(output.opening_seconds - self._last.step_seconds, 0)
            self._prompt_token_seconds = extra / max(tokens, _MIN_PROMPT_TOKENS)
        if (seconds := output.worker_seconds) is not None:
            if turn.plan.reason:  # The device runs such prompts as they are launched.
                seconds = max(seconds - tokens * self._prompt_token_seconds, 0)
            self._worker.add(seconds)

    def _observe_burst(self, num_rows: int, step: float, masks: float | None) -> None:
        size = num_rows.bit_length()
        if masks is None:
            self._masks, self._masked_step = Average(), Average()
        else:
            self._masks.add(masks)
            self._masked_step.add(step)
            # Were the device's waits taken for work, they would shorten the next turn.
            if earlier := self._by_size.get(size):
                step = min(step, earlier.bound(num_rows) * _MAX_SLOWDOWN)
        self._last = self._by_size[size] = _Burst(num_rows, step)
