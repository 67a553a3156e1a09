"""A vLLM worker extension that measures how long the GPU is busy."""

import math
from collections.abc import Iterable

import torch
from torch.profiler import ProfilerActivity, profile

import vllm_overlay.bench.weights  # noqa: F401  A worker learns of the loader here.


def covered_length(intervals: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, -math.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


class GpuProbe:
    def start_gpu_probe(self) -> None:
        self._gpu_profile = profile(activities=[ProfilerActivity.CUDA])
        self._gpu_profile.start()

    def stop_gpu_probe(self) -> dict[str, float]:
        torch.cuda.synchronize()
        self._gpu_profile.stop()
        assert self._gpu_profile.profiler is not None
        # The raw events: building torch's Python tree of them takes minutes.
        results = self._gpu_profile.profiler.kineto_results
        del self._gpu_profile
        assert results is not None
        intervals = (
            (event.start_ns(), event.start_ns() + event.duration_ns())
            for event in results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA
            and not event.is_user_annotation()
        )
        return {"busy_seconds": covered_length(intervals) / 1e9}
