"""Spreads a turn over the engine's calls: `execute_model`, `sample_tokens` and, if
some tokens leave early, `finish_batch`."""

import time
from typing import Any

import torch
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import AsyncModelRunnerOutput

from vllm_overlay.plan import Turn
from vllm_overlay.worker.grammar.grammars import Grammars
from vllm_overlay.worker.turn.launches import Job, LaunchQueue
from vllm_overlay.worker.turn.run import TurnRun, TurnRunner


class OpenTurn:
    """A turn that the engine has begun, and whose last output it has yet to ask for."""

    def __init__(
        self, turn: Turn, runner: TurnRunner, launches: LaunchQueue, grammars: Grammars
    ) -> None:
        self._plan, self._run = turn.plan, runner.run_turn(turn)
        self._launches, self._grammars = launches, grammars
        self._launch_time, self._seconds = runner.launch_time, 0.0
        if self._plan.reason:  # The scheduler fills its masks beside this forward pass.
            launches.drain()
            self._advance(None)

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
        if self._grammars.readback is None:  # Waiting on a grammar's steps is no guide.
            self._launch_time.add(self._seconds)
        return self._grammars.with_compiled(output)


def _until_next_stop(run: TurnRun, value: Any) -> Job:
    stop = run.send(value)
    while isinstance(stop, torch.cuda.Event):
        yield stop
        stop = next(run)
    return stop
