"""Measures one workload on one running vLLM."""

import dataclasses
from collections import Counter
from typing import Any

from vllm_overlay.bench.client import Client
from vllm_overlay.bench.offline import Offline
from vllm_overlay.bench.server import Server, rust_front_ends
from vllm_overlay.bench.workloads import SHAPES, Workload, arrival_times

Row = dict[str, Any]  # as it is saved

# The emulator is slow, so requests are cut short. Times need more turns than counts.
_HOST_COUNTED_TOKENS, _HOST_TIMED_TOKENS = 20, 80
# Timed runs have seeds from 0 up. Each seed has its own prompts.
_WARM_UP_SEED, _RATE_SEEDS, _PROFILE_SEED = -1, (-3, -2), -4


@dataclasses.dataclass
class Meter:
    """Fills `row`: first `warm_up`, then `time` for each repeat, and last `profile`."""

    client: Client
    vllm: Server | Offline
    workload: Workload
    on_host: bool
    max_tokens: int | None
    row: Row = dataclasses.field(default_factory=lambda: {"runs": [], "rate": None})

    def warm_up(self, stocks_row: Row | None) -> None:
        """`stocks_row` is None for stock itself, which sets any rate."""
        if rate := self.workload.rate:
            self.row["rate"] = stocks_row["rate"] if stocks_row else self._choose(rate)
        if self.on_host:
            self.vllm.call_worker("start_meter", "count")
            self._run(_WARM_UP_SEED, _HOST_COUNTED_TOKENS)
            self.row["counts"] = self.vllm.call_worker("stop_meter")
        else:
            self._run(_WARM_UP_SEED)

    def time(self) -> None:
        self._cache_shared_prefix()
        seed, before = len(self.row["runs"]), self._read_steps()
        if self.on_host:
            self.vllm.call_worker("start_meter", "time")
            run = self._run(seed, _HOST_TIMED_TOKENS)
            timing = self.vllm.call_worker("stop_meter")
            self.row.setdefault("timings", []).append(timing)
        else:
            run = self._run(seed)
        self.row["runs"].append(run)
        steps = self._read_steps() - before + Counter(self.row.get("steps"))
        family = self.vllm.process, *self.vllm.process.children(recursive=True)
        host_bytes = sum(process.memory_info().rss for process in family)
        self.row |= {"steps": dict(steps), "host_bytes": host_bytes}

    def profile(self) -> None:
        """The profiler slows every later launch, so nothing is timed after this."""
        self._cache_shared_prefix()
        self.vllm.call_worker("start_gpu_probe")
        tokens = self._run(_PROFILE_SEED)["tokens"]
        busy_seconds = self.vllm.call_worker("stop_gpu_probe")["busy_seconds"]
        # A profiler that has no access to the GPU's counters records nothing.
        self.row["gpu_seconds_per_token"] = busy_seconds / tokens or None

    def _choose(self, rate: str) -> float:
        if not rate.endswith("%"):
            return float(rate)
        max_tokens = _HOST_COUNTED_TOKENS if self.on_host else None
        seconds = min(self._run(seed, max_tokens)["seconds"] for seed in _RATE_SEEDS)
        return float(rate[:-1]) / 100 * len(self.workload.requests(0)) / seconds

    def _cache_shared_prefix(self) -> None:
        """Another workload may have evicted it."""
        if SHAPES[self.workload.name].shared_tokens:
            self._run(_WARM_UP_SEED, max_tokens=1, num_requests=1)

    def _run(
        self, seed: int, max_tokens: int | None = None, num_requests: int | None = None
    ) -> Row:
        limit = min(filter(None, (max_tokens, self.max_tokens)), default=None)
        bodies = self.workload.requests(seed, limit)[:num_requests]
        vllm, rate, before = self.vllm, self.row["rate"], self._front_end_seconds()
        if isinstance(vllm, Offline):
            sample = vllm.generate(bodies)
        else:
            arrivals = arrival_times(len(bodies), rate, seed) if rate else None
            concurrency = min(self.workload.concurrency, len(bodies))
            sample = self.client.measure(
                vllm.url, vllm.deadline, bodies, concurrency, arrivals
            )
        spent = self._front_end_seconds() - before
        return dataclasses.asdict(sample) | {"front_end_seconds": spent}

    def _front_end_seconds(self) -> float:
        processes = self.vllm.process, *rust_front_ends(self.vllm.process)
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def _read_steps(self) -> Counter[str]:
        """The overlay's steps: "graph", or why not. `LLM` keeps no metrics."""
        steps: Counter[str] = Counter()
        if isinstance(self.vllm, Server):
            for name, labels, value, *_ in self.vllm.samples():
                if name == "vllm_overlay_steps_total":
                    steps[labels["reason"] or "graph"] += int(value)
        return steps
