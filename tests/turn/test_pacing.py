import random

import pytest

from tests.support.engine import Engine, assert_same, run_jobs
from tests.support.mixes import greedy
from vllm_overlay.average import Average
from vllm_overlay.scheduler import pacing
from vllm_overlay.scheduler.pacing import (
    MARGIN,
    MAX_TURN_SECONDS,
    DeviceTimes,
    HostTimes,
    choose_pace,
)
from vllm_overlay.settings import MAX_STEPS


@pytest.mark.parametrize("seed", range(5))
def test_the_fewest_steps_that_cover_the_host_within_the_cap(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        step, engine, worker, front_end, prompts = (
            10 ** rng.uniform(-4, -1) for _ in range(5)
        )
        device = DeviceTimes(step, rng.choice([1, 1, 3]), rng.choice([0, prompts]))
        steps = choose_pace(HostTimes(engine, worker, front_end), device).usual
        assert 1 <= steps <= MAX_STEPS
        to_cover = MARGIN * max(engine + worker, front_end)
        assert (steps - 1) * step < to_cover
        room = max(MAX_TURN_SECONDS, engine + worker) - device.prompts
        longest = step * device.growth
        assert steps == 1 or steps * longest <= room
        is_capped = steps == MAX_STEPS or (steps + 1) * longest > room
        assert steps * step >= to_cover or is_capped


def test_one_step_where_the_device_is_the_limit_or_not_yet_timed():
    assert choose_pace(HostTimes(0.001, 0.0005, 0.002), DeviceTimes(0.0075)).usual == 1
    assert choose_pace(HostTimes(0.01, 0.01), DeviceTimes(0)).usual == 1


def test_slow_steps_still_burst_where_the_host_is_slower():
    assert choose_pace(HostTimes(0.010, 0.004), DeviceTimes(0.0117)).usual == 2
    assert choose_pace(HostTimes(0.040, 0.006), DeviceTimes(0.015)).usual == 3


def test_beside_a_request_on_vllms_path_only_idle_time_is_filled():
    host = HostTimes(0.005, 0.003, front_end=0.02)
    paces = [choose_pace(host, DeviceTimes(step)) for step in (0.0015, 0.003, 0.005)]
    assert [pace.beside_vllm for pace in paces] == [5, 2, 1]
    overlapping = host._replace(shares_process=False)
    assert choose_pace(overlapping, DeviceTimes(0.0015)).beside_vllm == 3


def test_a_stall_is_soon_forgotten():
    average = Average()
    for seconds in [0.001, 600, *[0.001] * 12]:
        average.add(seconds)
    assert average.seconds < 0.0015


def _run_with_step_time(llm, jobs, milliseconds):
    import torch

    pacing.MAX_TURN_SECONDS = 1.0  # The emulator is slow, and must not hit the cap.
    torch.cuda.Event.elapsed_time = lambda start, end: milliseconds
    return run_jobs(llm, jobs)


def test_a_running_engine_follows_the_devices_speed(models, stock):
    jobs = [greedy([5, 6], 100)]
    with Engine(models("dense")) as engine:
        slow, fast = (
            engine.call(_run_with_step_time, jobs, ms) for ms in (60_000, 0.001)
        )
    for run in slow, fast:
        assert_same(jobs, run, stock.run(jobs))
    assert set(slow.completions[0, 0].chunks) == {1}
    assert MAX_STEPS in fast.completions[0, 0].chunks
