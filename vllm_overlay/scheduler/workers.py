"""Keeps the scheduler's view of what its workers can do up to date."""

from collections.abc import Callable
from typing import Any

from vllm.v1.executor import Executor
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from vllm_overlay.errors import OverlayError
from vllm_overlay.plan import Capabilities

_TURN_CALLS = "execute_model", "sample_tokens", "finish_batch"


class Workers:
    """The workers of one engine, as the scheduler sees them between turns."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._known: Capabilities | None = None
        self._runner: Any = None  # if it is in this process
        if isinstance(executor, UniProcExecutor):
            self._runner = executor.driver_worker.model_runner
        executor.before_rpc = self._before_rpc

    def capabilities(self) -> Capabilities:
        if self._runner is not None:  # Any code in this process could have changed it.
            return self._runner.current_capabilities()
        if self._known is None:
            # They voted on their graphs at start-up. Only a changed model parts them.
            ranks: list[Capabilities] = self._executor.collective_rpc(_capabilities)
            self._known = next((rank for rank in ranks if rank.why_none), ranks[0])
        return self._known

    def _before_rpc(self, method: str | Callable) -> None:
        if method in _TURN_CALLS:
            return
        if self._runner is not None:
            self._runner.launch_deferred_steps()
        elif method != "take_draft_token_ids":  # Any other may change the model.
            self._known = None


def _capabilities(worker: Any) -> Capabilities:
    if not hasattr(worker.model_runner, "current_capabilities"):
        raise OverlayError(
            f"The worker of rank {worker.rank} runs without vllm-overlay. On its node, "
            "run `vllm-overlay apply`, and leave VLLM_OVERLAY as it is in the engine."
        )
    return worker.model_runner.current_capabilities()
