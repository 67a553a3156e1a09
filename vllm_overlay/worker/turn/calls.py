"""Spreads a turn over the engine's calls: `execute_model`, `sample_tokens` and, if
some tokens leave early, `finish_batch`."""

import statistics
import time
from typing import Any, NamedTuple

import torch
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_overlay.plan import Turn
from vllm_overlay.worker.grammar.grammars import AmendedOutput, Grammars
from vllm_overlay.worker.turn.launches import Job, LaunchQueue
from vllm_overlay.worker.turn.run import TurnRunner

# An eager pass that ends about when its launches do has left the device idle between.
_MIN_OVER_LAUNCH = 1.25


class VllmForward(NamedTuple):
    """The timing of a forward pass on vLLM's path, which may be eager or piecewise."""

    started: torch.cuda.Event
    finished: torch.cuda.Event
    launch_seconds: float

    def device_seconds(self) -> float | None:
        """None unless the device, and not the host, set its speed."""
        seconds = self.started.elapsed_time(self.finished) / 1000
        return seconds if seconds > self.launch_seconds * _MIN_OVER_LAUNCH else None


class OpenTurn:
    """A turn that the engine has begun, and whose last output it has yet to ask for."""

    def __init__(
        self, turn: Turn, runner: TurnRunner, launches: LaunchQueue, grammars: Grammars
    ) -> None:
        self._plan, self._run = turn.plan, runner.run_turn(turn)
        self._launches, self._grammars = launches, grammars
        self._seconds = 0.0  # in launches that waited for nothing
        self._after_waits: list[float] = []  # the seconds that followed each wait
        self._forward: VllmForward | None = None
        if self._plan.reason:  # The scheduler fills its masks beside this forward pass.
            launches.drain()
            started = runner.mark_time()
            self._advance(None)
            self._forward = VllmForward(started, runner.mark_time(), self._seconds)

    def sample(self, masks: GrammarOutput | None) -> AsyncModelRunnerOutput:
        output = self._advance(masks if self._plan.reason else None)
        if len(self._plan.segments) == 1:
            return self._close(output)
        return output if self._plan.early_req_ids else self.finish()

    def finish(self) -> AsyncModelRunnerOutput:
        return self._close(self._advance(None))

    def _advance(self, value: Any) -> AsyncModelRunnerOutput:
        return self._launches.submit(self._until_next_stop(value))

    def _until_next_stop(self, value: Any) -> Job:
        start = time.perf_counter()
        stop = self._run.send(value)
        self._seconds += time.perf_counter() - start
        while isinstance(stop, torch.cuda.Event):
            yield stop
            if not stop.query():  # Here, so that the wait is not timed as work.
                stop.synchronize()
            start = time.perf_counter()
            stop = next(self._run)
            self._after_waits.append(time.perf_counter() - start)
        return stop

    def _close(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        # vLLM's own step waits for a grammar inside its launch.
        has_hidden_wait = bool(self._plan.reason and self._grammars.readback)
        timed = AmendedOutput(output, lambda: self._times(has_hidden_wait))
        return self._grammars.with_compiled(timed)

    def _times(self, has_hidden_wait: bool) -> dict[str, Any]:
        """Fields of a `TurnOutput`, to be read once the device has run the turn."""
        times: dict[str, Any] = {}
        if not has_hidden_wait:
            times["worker_seconds"] = self._seconds
        if self._after_waits:
            times["mask_seconds"] = statistics.fmean(self._after_waits)
        if self._forward is not None:
            times["opening_seconds"] = self._forward.device_seconds()
        return times
