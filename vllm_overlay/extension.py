"""Plugs the overlay's scheduler, runner and metrics into patched vLLM."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm import envs
from vllm.plugins import EngineExtension

from vllm_overlay.errors import OverlayError
from vllm_overlay.graph_sizes import apply_graph_defaults
from vllm_overlay.log import logger
from vllm_overlay.reasons import Reason, reason_named
from vllm_overlay.settings import MAX_STEPS, Settings
from vllm_overlay.support import (
    why_config_is_stock,
    why_config_keeps_vllms_graphs,
)

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.interface import SchedulerInterface
    from vllm.v1.executor import Executor
    from vllm.v1.metrics.loggers import StatLoggerFactory
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class Overlay(EngineExtension):
    """The overlay, as vLLM's seams see it.

    Each method imports what its own process needs, and no more.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._engine_index = -1  # of the engine in this process, if there is one
        # By engine: why it started without bursts, or "".
        self._why_off: dict[int, str] = {}

    def apply_config_defaults(self, vllm_config: "VllmConfig") -> None:
        has_model = vllm_config.model_config is not None
        if has_model and not why_config_keeps_vllms_graphs(vllm_config):
            apply_graph_defaults(vllm_config)

    def get_model_runner_cls(
        self, vllm_config: "VllmConfig", default: type["GPUModelRunner"]
    ) -> type["GPUModelRunner"]:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        from vllm_overlay.worker.runner import OverlayRunner

        self._refuse_if_strict(why_config_is_stock(vllm_config))  # before weights load
        if why_config_keeps_vllms_graphs(vllm_config):
            splits = vllm_config.parallel_config.use_ubatching
            return OverlayRunner if splits and default is GPUModelRunner else default
        return OverlayRunner

    def get_scheduler_factory(
        self,
        vllm_config: "VllmConfig",
        default: type["SchedulerInterface"],
        executor: "Executor",
    ) -> Callable[..., "SchedulerInterface"]:
        from vllm_overlay.scheduler.burst import BurstScheduler
        from vllm_overlay.scheduler.connected import ConnectedScheduler
        from vllm_overlay.scheduler.counting import counting_variant
        from vllm_overlay.scheduler.reporting import EngineReporter
        from vllm_overlay.scheduler.workers import Workers

        if (reason := why_config_is_stock(vllm_config)) is None:
            workers = Workers(executor)
            if label := (capabilities := workers.capabilities()).why_none:
                reason = reason_named(label)
        self._refuse_if_strict(reason)
        self._engine_index = vllm_config.parallel_config.data_parallel_index
        status = self._why_off[self._engine_index] = str(reason or "")
        report = None
        if envs.VLLM_USE_RUST_FRONTEND:
            address = self._settings.metrics
            report = EngineReporter(vllm_config, status, address).record
        if reason is not None:
            _log_without_bursts(vllm_config, executor, reason)
            return counting_variant(default, reason, report)

        steps, tokens = self._settings.steps, capabilities.max_tokens
        logger.info(
            "vllm-overlay is on: graphed steps for up to %d requests and %s, "
            "%s a turn%s.",
            capabilities.max_rows,
            f"{tokens} tokens" if tokens else "no prompts (no_ragged_graphs)",
            f"{steps} steps" if steps else f"1 to {MAX_STEPS} steps",
            "".join(f"; off for {kind} (self_check)" for kind in capabilities.failed),
        )
        cls = ConnectedScheduler if vllm_config.kv_transfer_config else BurstScheduler
        return functools.partial(cls, workers.capabilities, steps, report=report)

    def get_max_steps_per_batch(self, vllm_config: "VllmConfig") -> int:
        if why_config_is_stock(vllm_config):
            return 1
        return self._settings.steps or MAX_STEPS

    def get_status(self) -> str | None:
        return self._why_off.get(self._engine_index)

    def receive_status(self, engine_index: int, status: str | None) -> None:
        if status is not None:
            self._why_off[engine_index] = status

    def get_stat_logger_factories(self) -> list["StatLoggerFactory"]:
        from vllm_overlay.metrics import OverlayStatLogger

        return [functools.partial(OverlayStatLogger, self._why_off)]

    def _refuse_if_strict(self, reason: Reason | None) -> None:
        if reason and self._settings.strict:
            raise OverlayError(
                f"vllm-overlay cannot burst ({reason}), and VLLM_OVERLAY=strict. "
                f"VLLM_OVERLAY=1 serves without bursts. The cause is {reason.explain()}"
            )


def _log_without_bursts(
    config: "VllmConfig", executor: "Executor", reason: Reason
) -> None:
    num_tokens = 0
    if not why_config_keeps_vllms_graphs(config):
        num_tokens = min(executor.collective_rpc(_max_ragged_tokens))
    if num_tokens:
        logger.info(
            "vllm-overlay is on: graphed forward passes for up to %d tokens; off for "
            "bursts: %s",
            num_tokens,
            reason.explain(),
        )
    else:
        logger.info(
            "vllm-overlay is off, and vLLM's own path runs: %s", reason.explain()
        )


def _max_ragged_tokens(worker: Any) -> int:
    return worker.model_runner.max_ragged_tokens()
