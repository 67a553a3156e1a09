"""Each family of hybrids in bursts, beside stock with the same drafter."""

import random
from typing import NamedTuple
from unittest.mock import patch

import pytest

from tests.conftest import HAS_GPU
from tests.hybrid.engines import MTP, NGRAM, hybrid_engine, regrets_in_transformers
from tests.support.engine import BLOCK_SIZE, Engine, Job, assert_same, core_of, run_jobs
from tests.support.events import preempt_at, run_with_limits
from tests.support.interruptions import (
    STEPS,
    assert_same_drafts,
    check_abort,
    check_preemption,
    check_stops,
)
from tests.support.mixes import greedy, random_mix, random_params, random_prompt

pytestmark = pytest.mark.skipif(
    HAS_GPU, reason="most recurrent kernels are not batch-invariant; see test_gpu.py"
)
in_ci, extended = pytest.mark.release, pytest.mark.extended
DENSE, FINE = {"prefix_cache_retention_interval": None}, {"prefix_match_unit": 4}
UNCACHED = {"enable_prefix_caching": False}
# The model, its drafter, its settings, and when it runs.
CASES = {
    "qwen3.5": ("qwen3.5", None, {}, extended),
    "qwen3.5-mtp": ("qwen3.5", MTP, {}, in_ci),
    "nemotron-h": ("nemotron-h", None, {}, in_ci),
    "lfm2-fine": ("lfm2", None, FINE, in_ci),
    "lfm2": ("lfm2", None, {}, extended),
    "falcon-h1": ("falcon-h1", None, DENSE, extended),
    "qwen3.5-moe-mtp": ("qwen3.5-moe", MTP, DENSE, extended),
    "qwen3.5-mtp-uncached": ("qwen3.5", MTP, UNCACHED, extended),
    "nemotron-h-ngram": ("nemotron-h", NGRAM, {}, extended),
    "lfm2-ngram": ("lfm2", NGRAM, {}, extended),
}


class Pair(NamedTuple):
    engine: Engine
    stock: Engine
    folder: str
    has_drafts: bool
    has_cache: bool


@pytest.fixture(
    scope="module", params=[pytest.param(key, marks=CASES[key][-1]) for key in CASES]
)
def started(request, hybrids):
    name, drafts, options, _ = CASES[request.param]
    eager = dict(overlay="0", enforce_eager=True)
    with (
        hybrid_engine(hybrids, name, drafts, steps=STEPS, **options) as engine,
        hybrid_engine(hybrids, name, drafts, **eager, **options) as stock,
    ):
        yield Pair(engine, stock, hybrids(name), bool(drafts), options != UNCACHED)


@pytest.fixture
def pair(started):
    """Their caches start alike, so that both cut a prompt into the same chunks."""
    for engine in started[:2]:
        engine.call(_reset_cache)
    return started


def _reset_cache(llm):
    assert llm.reset_prefix_cache()
    assert core_of(llm).vllm_config.cache_config.block_size == BLOCK_SIZE


def check(pair, jobs, runner=run_jobs, *args):
    run, expected = pair.engine.call(runner, jobs, *args), pair.stock.run(jobs)
    assert_same(jobs, run, expected)
    assert run.stock_reasons <= {"no_ragged_graphs", "prompt_logprobs"}
    return run, expected


def prompt_of(length, seed=0):
    return random_prompt(random.Random(1000 * seed + length), length)


def sampled(prompt, max_tokens, seed=5, **params):
    params |= dict(temperature=1.0, seed=seed, logprobs=2, ignore_eos=True)
    return Job(prompt, params | {"max_tokens": max_tokens})


def test_random_mixes_with_changing_bursts(pair):
    if not pair.has_drafts:
        check(pair, random_mix(1, 8), run_with_limits, 48, [1, 2, 3, 5, 8])
        return
    # Nothing whose drafts depend on when the host catches up.
    rng, jobs = random.Random(1), [greedy([7, 8] * 3, 24, logit_bias={7: 9.0, 8: 9.0})]
    for arrives, length in enumerate([2, 4, 7, 13, 21, 58]):
        params = random_params(rng)
        params.pop("stop", None)
        jobs.append(Job(random_prompt(rng, length), params, arrives))
    run, expected = check(pair, jobs, run_with_limits, 48, [1, 2, 3, 5, 8])
    assert_same_drafts(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    assert 0.05 < run.acceptance < 0.95


def test_a_state_block_ends_at_every_position_of_a_burst(pair):
    lengths = range(BLOCK_SIZE - 2 * STEPS, BLOCK_SIZE + 1)
    jobs = [greedy(prompt_of(length), 12, logprobs=2) for length in lengths]
    run, expected = check(pair, jobs)
    assert run.draft_counts == expected.draft_counts
    assert run.counts["graph"] > run.counts["turns"]
    assert regrets_in_transformers(pair.folder, jobs, run).max() < 0.01


def test_a_burst_crosses_a_boundary_but_not_two(pair):
    jobs = [greedy(prompt_of(9), 60, logprobs=2)]
    run, _ = check(pair, jobs, run_with_limits, 48, [32])
    if pair.has_cache and not pair.has_drafts:
        assert run.completions[0, 0].chunks[:3] == [1, BLOCK_SIZE, BLOCK_SIZE + 1]


def test_a_stop_at_every_position(pair):
    check_stops(*pair[:2], sampled(prompt_of(BLOCK_SIZE - 4), 3 * STEPS))


@pytest.mark.parametrize("interrupt", [check_abort, check_preemption])
@pytest.mark.parametrize("num_steps", range(STEPS + 1, 2 * STEPS + 1))
def test_an_interruption_at_every_position(pair, interrupt, num_steps):
    jobs = [sampled(prompt_of(BLOCK_SIZE - 4), 22), sampled(prompt_of(3), 9)]
    interrupt(*pair[:2], jobs, num_steps)


def test_a_preempted_request_resumes_from_a_state_that_its_burst_left(pair):
    lengths = range(BLOCK_SIZE - 2 * STEPS, BLOCK_SIZE - 2)
    jobs = [greedy(prompt_of(length), 24, logprobs=2) for length in lengths]
    run, _ = check(pair, jobs, preempt_at, 3, False)
    assert run.counts["preemptions"] > 0


def test_a_cache_hit_on_a_prefix_whose_owner_parked(pair):
    """The owners stop just before a boundary, on it and past it.

    Each then sits out steps at position 0, where its table has a cached state.
    """
    if not pair.has_cache:
        pytest.skip("there is no prefix cache")
    prompts = [prompt_of(2 * BLOCK_SIZE - 2, seed) for seed in range(4)]
    scouts = pair.stock.run([greedy(prompt, 5) for prompt in prompts]).completions
    outputs = [scouts[i, 0].token_ids[: 2 + i] for i in range(4)]
    pair.stock.call(_reset_cache)
    owners = [
        greedy(prompt, 30, stop_token_ids=tokens[-1:])
        for prompt, tokens in zip(prompts, outputs)
    ]
    check(pair, owners)

    prefixes = [prompt[: BLOCK_SIZE + 2] for prompt in prompts]
    prefixes += map(list.__add__, prompts, outputs)
    jobs = [greedy([*prefix, 9, 8, 7], 2, logprobs=3) for prefix in prefixes]
    run, expected = check(pair, jobs)
    assert run.counts["cache_hits"] == expected.counts["cache_hits"] > 8 * BLOCK_SIZE


def _run_with_blocks(llm, jobs, num_blocks):
    pool = core_of(llm).scheduler.kv_cache_manager.block_pool
    held = pool.get_new_blocks(pool.get_num_free_blocks() - num_blocks)
    run = run_with_limits(llm, jobs, 48, [3, 8])
    pool.free_blocks(held)
    run.leaked_blocks -= len(held)
    return run


def _count_groups(llm):
    return core_of(llm).scheduler.kv_cache_manager.num_kv_cache_groups


def test_under_kv_pressure(pair):
    jobs = [greedy(prompt_of(9 + 7 * i), 26, i, logprobs=1) for i in range(4)]
    num_blocks = pair.engine.call(_count_groups) * (7 if pair.has_drafts else 5)
    run, _ = check(pair, jobs, _run_with_blocks, num_blocks)
    assert run.counts["preemptions"] > 0


def _run_noting_first_turn(llm, jobs, num_blocks):
    scheduler, turns = core_of(llm).scheduler, []
    schedule = scheduler.schedule

    def noting(*args):
        turns.append(schedule(*args))
        return turns[-1]

    with patch.object(scheduler, "schedule", noting):
        _run_with_blocks(llm, jobs, num_blocks)
    return turns[0]


def test_a_burst_does_not_get_the_block_that_its_prompt_saves_a_state_to(pair):
    """Those of two groups and one more are free, and the burst wants three."""
    if "lfm2" not in pair.folder or pair.has_drafts:
        pytest.skip("the blocks are counted for LFM2 with no drafts")
    jobs = [greedy(prompt_of(2 * BLOCK_SIZE - 1), 4)]
    turn = pair.engine.call(_run_noting_first_turn, jobs, 7)
    saved = {
        block
        for group in turn.mamba_prefill_checkpoints.values()
        for _, block in group.values()
    }
    assert len(saved) == 2
    assert all(map(saved.isdisjoint, turn.scheduled_new_reqs[0].block_ids))
    assert turn.plan.segments[-1].num_steps == [1]
