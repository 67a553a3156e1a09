"""Launches turns in order, around their waits for the device.

A step with a grammar cannot be sampled until the host has the last step's tokens.
A worker with a process of its own just waits. One that shares the scheduler's thread
leaves the forward pass running and returns. It goes on once an output is asked for,
which is when that thread would otherwise sit idle.
"""

from collections import deque
from collections.abc import Generator

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput

# It yields each event that it is about to wait for.
Job = Generator[torch.cuda.Event, None, AsyncModelRunnerOutput | None]


class Launch(AsyncModelRunnerOutput):
    """A job's output. Asking for it launches whatever of the job was put off."""

    def __init__(self, job: Job, queue: "LaunchQueue | None") -> None:
        self.job, self._queue = job, queue
        self.is_launched = False
        self.output: AsyncModelRunnerOutput | None = None

    def get_kv_connector_output(self) -> None:
        return None

    def get_output(self) -> ModelRunnerOutput:
        while self._queue and not self.is_launched:
            self._queue.advance()
        assert self.output is not None
        output = self.output.get_output()
        if self._queue and self._queue.is_ready():
            # This gives the device work for as long as the scheduler has the thread.
            self._queue.advance()
        return output


class LaunchQueue:
    """The jobs that are not wholly launched yet, oldest first."""

    def __init__(self, defers: bool) -> None:
        self._defers = defers
        self._launches: deque[Launch] = deque()
        self._awaited: torch.cuda.Event | None = None

    def submit(self, job: Job) -> Launch:
        launch = Launch(job, self if self._defers else None)
        self._launches.append(launch)
        if self._awaited is None:
            self.advance()
        if not self._defers:
            self.drain()
        return launch

    def is_ready(self) -> bool:
        return self._awaited is not None and self._awaited.query()

    @torch.inference_mode()
    def advance(self) -> None:
        """Launch everything up to the next wait."""
        self._awaited = None
        while self._launches and self._awaited is None:
            launch = self._launches[0]
            try:
                self._awaited = next(launch.job)
            except StopIteration as end:
                launch.output, launch.is_launched = end.value, True
                self._launches.popleft()

    def drain(self) -> None:
        while self._launches:
            self.advance()
