"""Shows the counts from the engine, since the Rust front end's `/metrics` cannot."""

import time
from collections import Counter

from prometheus_client import start_http_server
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.metrics.stats import SchedulerStats

from vllm_overlay.errors import OverlayError
from vllm_overlay.log import logger
from vllm_overlay.metrics import OverlayStatLogger
from vllm_overlay.settings import Address


class EngineReporter:
    """Logs turns, steps and reasons, and serves them to Prometheus at `address`."""

    def __init__(
        self, config: VllmConfig, why_off: str, address: Address | None
    ) -> None:
        self._metrics: OverlayStatLogger | None = None
        self._totals: Counter[str] = Counter()
        self._stock_steps: Counter[str] = Counter()
        self._logged_at = time.monotonic()
        if address is not None:
            index = config.parallel_config.data_parallel_index
            self._metrics = OverlayStatLogger({index: why_off}, config, index)
            host, port = address.host, address.port + index
            try:
                start_http_server(port, host)
            except OSError as error:
                raise OverlayError(
                    f"VLLM_OVERLAY_METRICS: cannot listen on {host}:{port}: {error}."
                ) from error

    def record(self, stats: SchedulerStats) -> None:
        if self._metrics is not None:
            self._metrics.record(stats)
        counts = stats.extension_stats
        assert counts is not None
        self._totals.update(turns=counts["turns"], graph=counts["graph_steps"])
        self._stock_steps.update(counts["stock_steps"])
        if (now := time.monotonic()) - self._logged_at >= envs.VLLM_LOG_STATS_INTERVAL:
            self._logged_at = now
            self._log()

    def _log(self) -> None:
        reasons = [f"{name} {n}" for name, n in self._stock_steps.most_common()]
        logger.info(
            "vllm-overlay: %d turns, %d graphed steps, %d on vLLM's own path%s",
            self._totals["turns"],
            self._totals["graph"],
            self._stock_steps.total(),
            f" ({', '.join(reasons)})" if reasons else "",
        )
        self._totals.clear()
        self._stock_steps.clear()
