"""Keeps the scheduler's view of what its workers can do up to date."""

from typing import Any

from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from vllm_overlay.step.kinds import Capabilities


class Workers:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._known: tuple[int, Capabilities] | None = None

    def capabilities(self) -> Capabilities:
        """Only a call can change a worker in another process, so few turns ask them."""
        executor: Any = self._executor
        if not isinstance(executor, MultiprocExecutor):
            return _capabilities(executor.driver_worker)
        if self._known is None or self._known[0] != executor.num_other_rpcs:
            shared = Capabilities.shared_by(executor.collective_rpc(_capabilities))
            self._known = executor.num_other_rpcs, shared
        return self._known[1]


def _capabilities(worker: Any) -> Capabilities:
    return worker.model_runner.current_capabilities()
