"""Adds up the meter's readings over a worker's decode turns, for the benchmark."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.host import meter
from vllm_overlay.host.meter import METER


@dataclass
class Totals:
    turns: int = 0
    steps: int = 0
    launches: int = 0
    waits: int = 0
    # From the start of one decode turn to the start of the next, in all threads.
    cpu_seconds: float = 0.0
    tokens: int = 0


class TurnMeter:
    def __init__(self, counts_operations: bool, includes_engine: bool) -> None:
        self.totals = Totals()
        self._counts_operations = counts_operations
        self._includes_engine = (
            includes_engine  # With one rank, the two share a process.
        )
        self._num_tokens = 0  # in the current turn, if it only decodes
        self._host_seconds = 0.0

    def begin_turn(self, output: SchedulerOutput) -> None:
        num_rows = len(output.num_scheduled_tokens)
        decodes = (
            0 < num_rows == output.total_num_scheduled_tokens
            and not output.scheduled_new_reqs
        )
        now = time.process_time() - METER.device_seconds
        if decodes and self._num_tokens and self._includes_engine:
            self.totals.cpu_seconds += now - self._host_seconds
            self.totals.tokens += self._num_tokens
        self._host_seconds, self._num_tokens = now, 0
        if decodes:
            # Only the overlay's turns have a burst, and this must import on stock.
            burst = getattr(output, "burst", None)
            tokens = getattr(
                output, "num_tokens_to_settle", output.num_scheduled_tokens
            )
            self.totals.turns += 1
            self.totals.steps += burst.num_steps if burst else 1
            self._num_tokens = sum(tokens.values())

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        launches, waits = METER.launches, METER.waits
        with meter.counting() if self._counts_operations else contextlib.nullcontext():
            yield
        if self._num_tokens:
            self.totals.launches += METER.launches - launches
            self.totals.waits += METER.waits - waits
