"""The benchmark's agent and chat traffic stays on FULL graphs, with stock's output."""

import pytest

from tests.conftest import HAS_GPU
from tests.support.drafters import drafting_engine
from tests.support.engine import (
    Engine,
    Job,
    assert_same,
    count_launches,
)
from tests.support.grammars import guided
from tests.support.mixes import greedy
from vllm_overlay.bench.workloads import Workload

OPTIONS = dict(
    max_model_len=1200,
    max_num_batched_tokens=1024,
    max_num_seqs=4,
    kv_cache_memory_bytes=32 << 20,
)


def traffic(name, count):
    bodies = Workload(name, 2).requests(seed=0, max_tokens=9)[:count]
    jobs = []
    for index, body in enumerate(bodies):
        params = {
            key: body[key]
            for key in ("max_tokens", "ignore_eos", "temperature", "top_p")
            if key in body
        }
        jobs.append(Job(body["prompt"], params | {"seed": index}, arrives=2 * index))
    return jobs


def test_without_speculation_every_step_is_graphed(models):
    mixes = traffic("agent", 12), traffic("chat", 6)
    with Engine(models("dense"), overlay="0", **OPTIONS) as engine:
        expected = [engine.run(jobs) for jobs in mixes]
    with Engine(models("dense"), steps=4, **OPTIONS) as engine:
        for jobs, wanted in zip(mixes, expected):
            run = engine.run(jobs)
            assert_same(jobs, run, wanted)
            assert run.stock_reasons == set()
            assert run.counts["graph"] > 2 * run.counts["turns"]  # Bursts follow.


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_with_speculation_every_step_is_graphed(models, method):
    jobs = traffic("agent", 4) + traffic("chat", 3)
    with drafting_engine(models, method, overlay="0", **OPTIONS) as engine:
        expected = engine.run(jobs)
    with drafting_engine(models, method, steps=4, **OPTIONS) as engine:
        run = engine.run(jobs)
    assert_same(jobs, run, expected)
    assert run.stock_reasons == set()


@pytest.mark.skipif(HAS_GPU, reason="only the host platform counts launches")
def test_a_mixed_step_takes_at_most_ten_launches(models):
    jobs = [greedy([5 + i] * (3 + 4 * i), 20, arrives=i // 2 * 3) for i in range(6)]
    with Engine(models("dense"), steps=4) as engine:
        counts = engine.call(count_launches, jobs)
    assert counts["mixed_steps"] == 3
    assert 5 <= counts["mixed_launches"] / 3 <= 10


@pytest.mark.skipif(HAS_GPU, reason="only the host platform counts launches")
def test_a_deferred_step_counts_for_the_turn_that_planned_it(models):
    grammar = {"regex": "a{40}"}
    jobs = [guided(grammar, arrives=2 * i) for i in range(4)]
    with Engine(models("dense"), steps=4) as engine:
        counts = engine.call(count_launches, jobs)
    assert 7 <= counts["mixed_launches"] / counts["mixed_steps"] <= 10
