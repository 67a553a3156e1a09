"""Keeps the scheduler's view of what its workers can do up to date."""

from collections.abc import Callable, Sequence
from typing import Any

from vllm.v1.executor import Executor
from vllm.v1.executor.uniproc_executor import UniProcExecutor

from vllm_overlay.plan import Capabilities
from vllm_overlay.reasons import Reason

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
            self._known = _shared_by(self._executor.collective_rpc(_capabilities))
        return self._known

    def _before_rpc(self, method: str | Callable) -> None:
        if method in _TURN_CALLS:
            return
        if self._runner is not None:
            self._runner.launch_deferred_steps()
        elif method != "take_draft_token_ids":  # Any other may change the model.
            self._known = None


def _capabilities(worker: Any) -> Capabilities:
    return worker.model_runner.current_capabilities()


def _shared_by(ranks: Sequence[Capabilities]) -> Capabilities:
    failed = sorted({kind for rank in ranks for kind in rank.failed})
    kinds = tuple(kind for kind in ranks[0].kinds if kind not in failed)
    why_none = next((rank.why_none for rank in ranks if rank.why_none), None)
    return Capabilities(
        min(rank.max_rows for rank in ranks),
        min(rank.max_tokens for rank in ranks),
        kinds,
        tuple(failed),
        why_none or (None if kinds else Reason.SELF_CHECK),
    )
