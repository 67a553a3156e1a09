"""Measures one workload on one running vLLM."""

import dataclasses
from typing import Any

from vllm_overlay.bench.client import Client
from vllm_overlay.bench.offline import Offline
from vllm_overlay.bench.server import Server
from vllm_overlay.bench.workloads import Workload, arrival_times

Row = dict[str, Any]  # as it is saved

# The emulator is slow, so requests are cut short. Times need more turns than counts.
_HOST_COUNTED_TOKENS, _HOST_TIMED_TOKENS = 20, 80


@dataclasses.dataclass
class Meter:
    client: Client
    vllm: Server | Offline
    workload: Workload
    on_host: bool
    rate: float | None = None  # requests a second

    def measure(self, repeats: int, stocks_row: Row | None) -> Row:
        """`stocks_row` is None for stock itself."""
        if rate := self.workload.rate:
            self.rate = stocks_row["rate"] if stocks_row else self._choose_rate(rate)
        row = self._count(repeats) if self.on_host else self._time(repeats)
        family = self.vllm.process, *self.vllm.process.children(recursive=True)
        host_bytes = sum(process.memory_info().rss for process in family)
        return row | {"rate": self.rate, "host_bytes": host_bytes}

    def _choose_rate(self, rate: str) -> float:
        if not rate.endswith("%"):
            return float(rate)
        max_tokens = _HOST_COUNTED_TOKENS if self.on_host else None
        seconds = min(self._run(seed, max_tokens)["seconds"] for seed in (-3, -2))
        return float(rate[:-1]) / 100 * len(self.workload.requests(0)) / seconds

    def _run(self, seed: int, max_tokens: int | None = None) -> Row:
        bodies = self.workload.requests(seed, max_tokens)
        before = self._front_end_seconds()
        if isinstance(self.vllm, Offline):
            sample = self.vllm.generate(bodies)
        else:
            arrivals = (
                arrival_times(len(bodies), self.rate, seed) if self.rate else None
            )
            sample = self.client.measure(
                self.vllm.url, bodies, self.workload.concurrency, arrivals
            )
        spent = self._front_end_seconds() - before
        return dataclasses.asdict(sample) | {"front_end_seconds": spent}

    def _front_end_seconds(self) -> float:
        return sum(self.vllm.process.cpu_times()[:2])

    def _time(self, repeats: int) -> Row:
        self._run(-1)  # Warms up, and caches the shared prefix.
        runs = [self._run(seed) for seed in range(repeats)]
        # The profiler slows the host, so it has a pass of its own.
        self.vllm.call_worker("start_gpu_probe")
        tokens = self._run(repeats)["tokens"]
        busy_seconds = self.vllm.call_worker("stop_gpu_probe")["busy_seconds"]
        return {"runs": runs, "gpu_seconds_per_token": busy_seconds / tokens}

    def _count(self, repeats: int) -> Row:
        def metered(mode: str, seed: int, max_tokens: int) -> tuple[Row, Row]:
            self.vllm.call_worker("start_meter", mode)
            run = self._run(seed, max_tokens)
            return self.vllm.call_worker("stop_meter"), run

        counts, _ = metered("count", -1, _HOST_COUNTED_TOKENS)
        timings, runs = zip(
            *(metered("time", seed, _HOST_TIMED_TOKENS) for seed in range(repeats))
        )
        return {"counts": counts, "timings": list(timings), "runs": list(runs)}
