"""Says on `/metrics` whether bursts are on. It needs none of the patches."""

from prometheus_client import Gauge

_BURSTS = Gauge(
    "vllm_overlay_bursts_on",
    "1 if steps run in graphed bursts. Otherwise 0, with the reason.",
    ["model_name", "engine", "reason"],
    multiprocess_mode="mostrecent",
)


class BurstsGauge:
    """One engine's series. Its reason is empty while bursts are on."""

    def __init__(self, model_name: object, engine: object) -> None:
        self._labels = model_name, engine
        self._reason: str | None = None

    def show(self, reason: str) -> None:
        if reason == self._reason:
            return
        if self._reason is not None:
            # With several API servers a series cannot be removed, so it goes to 0 too.
            _BURSTS.labels(*self._labels, self._reason).set(0)
            _BURSTS.remove(*self._labels, self._reason)
        _BURSTS.labels(*self._labels, reason).set(not reason)
        self._reason = reason
