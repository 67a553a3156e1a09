"""Adds up the meter's readings over a worker's turns, for the benchmark."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.host import meter
from vllm_overlay.host.meter import METER


@dataclass
class _DecodeTurn:
    rows: int
    steps: int
    tokens: int
    launches: int = 0
    waits: int = 0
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
        self._turn_start = 0.0
        self._has_prompts = self._is_overlay_turn = self._is_launching = False
        self._mixed_launches: list[int] = []  # of each step that admitted requests

    def begin_turn(self, output: SchedulerOutput) -> None:
        # Let the engine's output thread finish. Beside the emulator, which drops the
        # GIL at every operation, it would spend its time on failed wake-ups.
        time.sleep(0.02)
        self._has_prompts = bool(output.scheduled_new_reqs)
        if self._has_prompts:
            self._mixed_launches.append(0)
        self._is_overlay_turn = hasattr(output, "burst")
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
        # Only the overlay's turns have these, and this must import on stock.
        burst = getattr(output, "burst", None)
        tokens = getattr(output, "num_tokens_to_settle", output.num_scheduled_tokens)
        self._current = _DecodeTurn(
            rows, max(burst.num_steps) if burst else 1, sum(tokens.values())
        )
        self._turns.append(self._current)
        self._turn_start = now

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        if self._is_launching:
            yield
            return
        self._is_launching = True
        launches, waits = METER.launches, METER.waits
        with meter.counting() if self._counts_operations else contextlib.nullcontext():
            yield
        self._is_launching = False
        if self._has_prompts:
            self._mixed_launches[-1] += METER.launches - launches
            # The overlay launches such a step in one call, and its burst in the next.
            self._has_prompts = not self._is_overlay_turn
        if self._current:
            self._current.launches += METER.launches - launches
            self._current.waits += METER.waits - waits

    def totals(self) -> dict[str, float]:
        """Decode turns count only with a nearly full batch."""
        most = max((turn.rows for turn in self._turns), default=0)
        turns = [turn for turn in self._turns if turn.rows >= 0.9 * most]
        return {
            "turns": len(turns),
            "steps": sum(turn.steps for turn in turns),
            "launches": sum(turn.launches for turn in turns),
            "waits": sum(turn.waits for turn in turns),
            "mixed_steps": len(self._mixed_launches),
            "mixed_launches": sum(self._mixed_launches),
            "cpu_seconds": sum(turn.cpu_seconds or 0 for turn in turns),
            "tokens": sum(turn.tokens for turn in turns if turn.cpu_seconds),
        }
