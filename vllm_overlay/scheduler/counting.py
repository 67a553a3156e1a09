"""Counts turns and steps, and sends the counts out with vLLM's own stats."""

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.outputs import ModelRunnerOutput

Report = Callable[[SchedulerStats], None]  # It is given all stats that carry counts.


class CountingScheduler(Scheduler):
    """vLLM's scheduler, whose stats also carry what `/metrics` shows of the overlay."""

    why_off = ""  # why no step runs in a burst, if none does

    def __init__(self, report: Report | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._report = report
        self._reset_counts()

    def _reset_counts(self) -> None:
        self._num_turns = self._num_graph_steps = 0
        self._num_stock_steps: Counter[str] = Counter()
        self._split_outcomes: Counter[str] = Counter()

    def count_turn(self, num_graph_steps: int) -> None:
        self._num_turns += 1
        self._num_graph_steps += num_graph_steps
        if num_graph_steps and self.parallel_config.use_ubatching:
            self._split_outcomes["graph"] += num_graph_steps

    def count_stock_step(self, reason: str, output: ModelRunnerOutput) -> None:
        # A forward pass that missed its graph is the greater loss.
        self._num_stock_steps[output.cudagraph_miss or str(reason)] += 1
        if output.ubatch_outcome:
            self._split_outcomes[output.ubatch_outcome] += 1

    def make_stats(self, *args: Any, **kwargs: Any) -> SchedulerStats | None:
        stats = super().make_stats(*args, **kwargs)
        if stats is not None and (self._num_turns or self._num_stock_steps):
            stats.extension_stats = {
                "why_off": str(self.why_off),
                "turns": self._num_turns,
                "graph_steps": self._num_graph_steps,
                "stock_steps": dict(self._num_stock_steps),
                "split_outcomes": dict(self._split_outcomes),
            }
            self._reset_counts()
            if self._report is not None:
                self._report(stats)
        return stats


class _StockScheduler(CountingScheduler):
    def __init__(self, reason: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.why_off = reason

    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        if scheduler_output.total_num_scheduled_tokens:
            self.count_turn(0)
            self.count_stock_step(self.why_off, model_runner_output)
        return super().update_from_output(scheduler_output, model_runner_output)


class _StockAsyncScheduler(_StockScheduler, AsyncScheduler):
    pass


def counting_variant(
    scheduler_cls: type[SchedulerInterface], reason: str, report: Report | None
) -> Callable[..., SchedulerInterface]:
    """vLLM's scheduler, counting every step as stock. Any other class is left alone."""
    variants: dict[type, type] = {
        Scheduler: _StockScheduler,
        AsyncScheduler: _StockAsyncScheduler,
    }
    if scheduler_cls in variants:
        return functools.partial(variants[scheduler_cls], reason, report=report)
    return scheduler_cls
