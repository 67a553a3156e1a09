"""Counts turns and steps, and sends the counts out with vLLM's own stats."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.metrics.stats import SchedulerStats


class CountingScheduler(Scheduler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reset_counts()

    def _reset_counts(self) -> None:
        self._num_turns = self._num_graph_steps = 0
        self._num_stock_steps: Counter[str] = Counter()

    def count_turn(self, num_graph_steps: int, stock_reason: str | None) -> None:
        """`stock_reason` says why the turn's first step is not a graph step."""
        self._num_turns += 1
        self._num_graph_steps += num_graph_steps
        if stock_reason is not None:
            self._num_stock_steps[stock_reason] += 1

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and self._num_turns:
            stats.extension_stats = {
                "turns": self._num_turns,
                "graph_steps": self._num_graph_steps,
                "stock_steps": dict(self._num_stock_steps),
            }
            self._reset_counts()
        return stats


class _StockScheduler(CountingScheduler):
    def __init__(self, reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._reason = reason

    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        output = super().schedule(throttle_prefills)
        if output.total_num_scheduled_tokens:
            self.count_turn(0, self._reason)
        return output


class _StockAsyncScheduler(_StockScheduler, AsyncScheduler):
    pass


def counting_variant(
    scheduler_cls: type[SchedulerInterface], reason: str
) -> Callable[..., SchedulerInterface]:
    """vLLM's scheduler, counting every step as stock. Any other class is left alone."""
    variants: dict[type, type] = {
        Scheduler: _StockScheduler,
        AsyncScheduler: _StockAsyncScheduler,
    }
    if scheduler_cls in variants:
        return functools.partial(variants[scheduler_cls], reason)
    return scheduler_cls
