"""Spreads a turn over the engine's calls: `execute_model`, `sample_tokens` and, if
some tokens leave early, `finish_batch`."""

import functools
import time
from typing import Any, NamedTuple

import torch
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_overlay.plan import Turn
from vllm_overlay.worker.grammar.grammars import AmendedOutput, Grammars
from vllm_overlay.worker.turn.launches import Job, LaunchQueue
from vllm_overlay.worker.turn.run import TurnRun, TurnRunner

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
        self._seconds = 0.0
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
        start = time.perf_counter()
        launch = self._launches.submit(_until_next_stop(self._run, value))
        self._seconds += time.perf_counter() - start
        return launch

    def _close(self, output: AsyncModelRunnerOutput) -> AsyncModelRunnerOutput:
        # Waiting on a grammar's steps is no guide.
        seconds = self._seconds if self._grammars.readback is None else None
        times = functools.partial(_times, seconds, self._forward)
        return self._grammars.with_compiled(AmendedOutput(output, times))


def _times(seconds: float | None, forward: VllmForward | None) -> dict[str, Any]:
    """Fields of a `TurnOutput`, to be read once the device has run the turn."""
    opening = {"opening_seconds": forward.device_seconds()} if forward else {}
    return {"worker_seconds": seconds, **opening}


def _until_next_stop(run: TurnRun, value: Any) -> Job:
    stop = run.send(value)
    while isinstance(stop, torch.cuda.Event):
        yield stop
        stop = next(run)
    return stop
