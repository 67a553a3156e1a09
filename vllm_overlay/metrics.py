"""Publishes the scheduler's counts to Prometheus.

It runs in the Python API server, or under the Rust front end in the engine.
"""

from collections.abc import Mapping
from typing import Any

from prometheus_client import Counter
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from vllm_overlay.gauge import BurstsGauge

_LABELS = ["model_name", "engine"]
_TURNS = Counter("vllm_overlay_turns", "Round trips through the scheduler.", _LABELS)
_STEPS = Counter(
    "vllm_overlay_steps",
    "Forward passes, by whether the whole step replayed from graphs, and if not, why.",
    [*_LABELS, "path", "reason"],
)
_SPLITS = Counter(
    "vllm_overlay_microbatch_steps",
    "With micro-batching on: steps that were split, and why the others were not.",
    [*_LABELS, "outcome"],
)


class OverlayStatLogger(StatLoggerBase):
    def __init__(
        self, why_off: Mapping[int, str], vllm_config: VllmConfig, engine_index: int = 0
    ) -> None:
        """`why_off` is each engine's reason for no bursts at start-up, or empty."""
        self._labels = vllm_config.model_config.served_model_name, engine_index
        self._gauge = BurstsGauge(*self._labels)
        if engine_index in why_off:
            self._gauge.show(why_off[engine_index])
        self._turns = _TURNS.labels(*self._labels)
        self._graph_steps = _STEPS.labels(*self._labels, "graph", "")

    def record(
        self, scheduler_stats: SchedulerStats | None, *args: Any, **kwargs: Any
    ) -> None:
        if scheduler_stats is None or not (counts := scheduler_stats.extension_stats):
            return
        self._gauge.show(counts["why_off"])
        self._turns.inc(counts["turns"])
        self._graph_steps.inc(counts["graph_steps"])
        for reason, steps in counts["stock_steps"].items():
            _STEPS.labels(*self._labels, "stock", reason).inc(steps)
        for outcome, steps in counts["split_outcomes"].items():
            _SPLITS.labels(*self._labels, outcome).inc(steps)

    def log_engine_initialized(self) -> None:
        """The engine core logs the overlay's start-up line."""
