"""Adds up the meter's readings over a worker's turns, for the benchmark."""

import contextlib
import threading
import time
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.host import meter
from vllm_overlay.host.meter import METER
from vllm_overlay.plan import Turn


@dataclass
class _Account:
    launches: int = 0
    waits: int = 0


@dataclass(kw_only=True)
class _DecodeTurn(_Account):
    rows: int
    steps: int
    tokens: int
    cpu_seconds: float | None = None  # until the next turn, if that decodes too


def _host_seconds() -> float:
    """CPU time in Python's threads. Idle native ones poll for as long as we emulate."""
    idents = (thread.ident for thread in threading.enumerate() if thread.ident)
    clocks = map(time.pthread_getcpuclockid, idents)
    return sum(map(time.clock_gettime, clocks)) - METER.device_seconds


class TurnMeter:
    def __init__(self, counts_operations: bool, includes_engine: bool) -> None:
        self._counts_operations = counts_operations
        self._includes_engine = includes_engine  # One rank shares the engine's process.
        self._turns: list[_DecodeTurn] = []
        self._current: _DecodeTurn | None = None
        self._turn_start, self._is_turn = 0.0, False
        self._mixed_steps: list[_Account] = []  # those that admitted requests
        self._due: list[_Account] = []  # for the turn's next calls or jobs
        self._open: list[_Account] = []  # The last of these is being charged.
        self._launches, self._waits = METER.launches, METER.waits  # already charged

    def begin_turn(self, output: SchedulerOutput) -> None:
        # Let the engine's output thread finish. Beside the emulator, which drops the
        # GIL at every operation, it would spend its time on failed wake-ups.
        time.sleep(0.02)
        plan = output.plan if isinstance(output, Turn) else None
        self._is_turn, self._due = plan is not None, []
        if output.scheduled_new_reqs:
            self._mixed_steps.append(_Account())
            # vLLM launches its own step in two parts, around the scheduler's masks.
            self._due = self._mixed_steps[-1:] * (1 if plan and not plan.reason else 2)
        previous, self._current, now = self._current, None, _host_seconds()
        rows = len(output.num_scheduled_tokens)
        num_drafts = sum(map(len, output.scheduled_spec_decode_tokens.values()))
        if (
            output.scheduled_new_reqs
            or not 0 < rows == output.total_num_scheduled_tokens - num_drafts
        ):
            return
        if previous and self._includes_engine:
            previous.cpu_seconds = now - self._turn_start
        later = plan.later_steps().values() if plan else ()
        num_tokens = output.total_num_scheduled_tokens
        self._current = _DecodeTurn(
            rows=rows,
            steps=1 + max(later, default=0),
            tokens=num_tokens + sum(later) * num_tokens // rows,
        )
        self._turns.append(self._current)
        self._turn_start = now

    def launching(self) -> contextlib.AbstractContextManager[None]:
        """Goes around each call of the worker. A turn is charged job by job."""
        if self._is_turn:
            return contextlib.nullcontext()
        return self._charging(self._next_account())

    def _next_account(self) -> _Account:
        return self._due.pop() if self._due else self._current or _Account()

    def follow(self, job: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
        """Charge a job to the turn that made it, even if it runs in a later one."""
        account = self._next_account()

        def charged() -> Generator[Any, None, Any]:
            while True:
                with self._charging(account):
                    try:
                        event = next(job)
                    except StopIteration as end:
                        return end.value
                yield event

        return charged()

    @contextlib.contextmanager
    def _charging(self, account: _Account) -> Iterator[None]:
        counts = self._counts_operations and not self._open
        self._settle()
        self._open.append(account)
        with meter.counting() if counts else contextlib.nullcontext():
            yield
        self._settle()
        self._open.pop()

    def _settle(self) -> None:
        if self._open:
            self._open[-1].launches += METER.launches - self._launches
            self._open[-1].waits += METER.waits - self._waits
        self._launches, self._waits = METER.launches, METER.waits

    def totals(self) -> dict[str, float]:
        """Decode turns count only with a nearly full batch."""
        most = max((turn.rows for turn in self._turns), default=0)
        turns = [turn for turn in self._turns if turn.rows >= 0.9 * most]
        return {
            "turns": len(turns),
            "steps": sum(turn.steps for turn in turns),
            "launches": sum(turn.launches for turn in turns),
            "waits": sum(turn.waits for turn in turns),
            "mixed_steps": len(self._mixed_steps),
            "mixed_launches": sum(step.launches for step in self._mixed_steps),
            "cpu_seconds": sum(turn.cpu_seconds or 0 for turn in turns),
            "tokens": sum(turn.tokens for turn in turns if turn.cpu_seconds),
        }
