import random

import pytest
from vllm.v1.core.sched.output import SchedulerOutput

from tests.null_gpu.simulate.fit import MEASURED
from tests.support.engine import Engine, assert_same, run_jobs
from tests.support.mixes import greedy
from vllm_overlay.average import Average
from vllm_overlay.plan import Plan, Segment, Turn, TurnOutput
from vllm_overlay.scheduler import pacing
from vllm_overlay.scheduler.pacer import Pacer
from vllm_overlay.scheduler.pacing import (
    MARGIN,
    MAX_TURN_SECONDS,
    DeviceTimes,
    HostTimes,
    choose_pace,
)
from vllm_overlay.scheduler.planning import ScheduledStep
from vllm_overlay.settings import MAX_STEPS

SUITE = {
    f"{deployment} {workload}": measured
    for deployment, rows in MEASURED.items()
    for workload, measured in rows.items()
}


@pytest.mark.parametrize("seed", range(5))
def test_the_fewest_steps_that_cover_the_host_within_the_cap(seed):
    rng = random.Random(seed)
    for _ in range(1000):
        step, engine, worker, prompts = (10 ** rng.uniform(-4, -1) for _ in range(4))
        slowest = step * rng.choice([1, 1, 3])
        device = DeviceTimes(step, slowest, rng.choice([0, prompts]))
        steps = choose_pace(HostTimes(engine, worker), device).usual
        assert 1 <= steps <= MAX_STEPS
        to_cover = (engine + worker) * MARGIN
        assert (steps - 1) * step < to_cover
        room = max(MAX_TURN_SECONDS, engine + worker) - device.prompts
        assert steps == 1 or steps * (step if steps == 2 else slowest) <= room
        is_capped = steps == MAX_STEPS or (steps + 1) * slowest > room
        assert steps * step >= to_cover or is_capped


@pytest.mark.parametrize("row", SUITE)
def test_each_suite_row_keeps_its_device_busy_within_stocks_gap(row):
    """A turn is taken to cost the host as much as all of stock's step, at worst."""
    step = SUITE[row].busy / 1000
    for host_ms, least_busy in zip(SUITE[row].wall, (0.9, 0.85)):
        host = host_ms / 1000
        times = HostTimes(0.75 * host, 0.25 * host, front_end=host)
        on_device = step * choose_pace(times, DeviceTimes(step)).usual
        assert on_device / max(on_device, host) >= least_busy
        assert on_device <= max(MAX_TURN_SECONDS, host)


@pytest.mark.parametrize("start", [1, 6])
@pytest.mark.parametrize(
    ("turn_ms", "step_ms", "settled"),
    [
        (0, 0, {1}),
        (2, 0.8, {1}),
        (6, 1, {3}),
        (1, 2, {1, 2}),
        (3, 5, {6}),
        (99, 0, {6}),
    ],
)
def test_turns_settle_where_the_front_end_keeps_up(start, turn_ms, step_ms, settled):
    """It spends some time on each turn and some on each step, and has one core."""
    step, steps = 0.0039, start
    for _ in range(8):
        front_end = min((turn_ms + step_ms * steps) / 1000, step * steps)
        host = HostTimes(0.001, 0.001, front_end, turn=step * steps)
        steps = choose_pace(host, DeviceTimes(step)).usual
    assert steps in settled


def test_with_a_grammar_the_schedulers_turn_is_spread_over_more_steps():
    host, device = HostTimes(0.0018, 0.0006), DeviceTimes(0.0023)
    with_masks = host._replace(masks=0.0012)
    assert choose_pace(host, device).usual == 2
    assert choose_pace(with_masks, device).usual == 6
    assert choose_pace(with_masks._replace(shares_process=False), device).usual == 2
    assert choose_pace(with_masks, DeviceTimes(0.0075)).usual == 1


def settle(pacer, num_rows, num_tokens=0, reason=None, **seconds):
    step, req_ids = SchedulerOutput.make_empty(), list(map(str, range(num_rows)))
    step.total_num_scheduled_tokens = num_tokens or num_rows
    plan = Plan((Segment(req_ids, [2] * num_rows, None),), reason)
    times = {f"{name}_seconds": value for name, value in seconds.items()}
    pacer.observe(Turn.of(step, plan), TurnOutput(req_ids=req_ids, **times))


def steps_for(pacer, num_rows, num_tokens=0):
    rows = dict.fromkeys(map(str, range(num_rows)), 100)
    step = ScheduledStep(*[None] * len(ScheduledStep._fields))
    step = step._replace(steps_left=rows, num_tokens=num_tokens or num_rows)
    return pacer.pace(step).usual


def test_a_batch_that_has_grown_does_not_take_the_small_ones_steps():
    pacer = Pacer(True, 1)
    settle(pacer, 1, step=0.0014, worker=0.015)
    assert [steps_for(pacer, rows) for rows in (1, 4, 256)] == [17, 4, 2]
    settle(pacer, 256, step=0.0039)
    settle(pacer, 1, step=0.0014)
    assert steps_for(pacer, 256) == 6


def test_a_steps_prompts_count_toward_the_cap():
    pacer = Pacer(True, 1)
    settle(pacer, 8, 1008, step=0.002, opening=0.012, worker=0.015)
    assert [steps_for(pacer, 8, tokens) for tokens in (8, 1008, 4008)] == [12, 7, 1]


@pytest.mark.parametrize(
    ("reason", "on_device", "steps"),
    [("num_tokens", 0.055, 1), ("num_tokens", None, 3), (None, 0.055, 3)],
)
def test_an_eager_steps_device_time_is_set_against_its_launch(reason, on_device, steps):
    pacer = Pacer(True, 1)
    settle(pacer, 32, 2048, reason, step=0.008, opening=on_device, worker=0.030)
    assert steps_for(pacer, 32) == steps


def test_waiting_for_masks_is_not_taken_for_the_devices_work():
    pacer = Pacer(True, 1)
    settle(pacer, 64, step=0.0022, mask=0.0012, worker=0.0024)
    before = steps_for(pacer, 64)
    settle(pacer, 64, step=0.0038, mask=0.0012, worker=0.0024)
    assert steps_for(pacer, 64) >= before - 1 > 4
    settle(pacer, 64, step=0.0022, worker=0.0024)
    assert steps_for(pacer, 64) == 2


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
