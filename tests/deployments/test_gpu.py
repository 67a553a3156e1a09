"""vLLM's real LoRA kernels, KV copies and sleep, in one engine."""

import pytest

from tests.deployments.checks import assert_same_in_bursts
from tests.deployments.loras import EVERY, write_lora
from tests.deployments.rollouts import JOBS, reload_from_disk, rollouts
from tests.deployments.test_connector import EVERY_TOKEN, LOADED, from_the_cpus_cache
from tests.deployments.test_lora import OPTIONS
from tests.support.engine import Engine
from tests.support.mixes import greedy

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def overlay(models):
    options = OPTIONS | EVERY_TOKEN | dict(enable_sleep_mode=True)
    with Engine(models("dense"), **options) as engine:
        yield engine


def test_loras_kv_is_saved_and_loaded(models, overlay, tmp_path):
    jobs = [greedy([5, 6, 7] * 12, 20, row, logprobs=1) for row in range(3)]
    for lora_id in 1, 2:
        jobs[lora_id].lora = write_lora(models("dense"), tmp_path, lora_id, EVERY)
    with Engine(models("dense"), overlay="0", **OPTIONS) as stock:
        expected = stock.run(jobs)
    assert_same_in_bursts(jobs, overlay.run(jobs), expected)
    run = overlay.call(from_the_cpus_cache, jobs)
    assert_same_in_bursts(jobs, run, expected)
    assert run.counts[LOADED] == 3 * 32


def test_rollouts_are_stocks(models, overlay, stocks_rollouts):
    runs = overlay.call(rollouts, reload_from_disk, models("perturbed"))
    for run, expected in zip(runs, stocks_rollouts, strict=True):
        assert_same_in_bursts(JOBS, run, expected)
