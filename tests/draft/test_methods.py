"""Every drafter and every kind of verification, beside stock's."""

import random

import pytest

from tests.conftest import HAS_GPU
from tests.support.drafters import drafting_engine, target_of
from tests.support.engine import (
    BLOCK_SIZE,
    Engine,
    Job,
    assert_same,
    count_launches,
    run_jobs,
    runner_of,
)
from tests.support.mixes import greedy, random_mix, random_params, random_prompt

PROBABILISTIC = {"draft_sample_method": "probabilistic"}
BLOCK = {"rejection_sample_method": "block"}
SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
# The method, its settings, and the range of its acceptance rate.
CASES = {
    "ngram": ("ngram", {"num_speculative_tokens": 2} | BLOCK, (0.01, 0.9)),
    "draft_model": ("draft_model", {}, (0.05, 0.8)),
    "exact_copy": (
        "draft_model",
        {"num_speculative_tokens": 8, "model": "dense"} | PROBABILISTIC | BLOCK,
        (0.3, 1),
    ),
    "eagle": (
        "eagle",
        {"num_speculative_tokens": 1, "draft_temperature_scale": 2.0} | PROBABILISTIC,
        (0.01, 0.9),
    ),
    "eagle3": ("eagle3", {}, (0, 0.05)),
    "mtp": ("mtp", PROBABILISTIC, (0.01, 0.9)),
    # Wrong drafts reach the output, so this compares the drafts themselves.
    "synthetic": ("eagle3", SYNTHETIC, (0.3, 0.7)),
}


def same_drafts_mix(seed):
    """Nothing whose drafts or their counts depend on when the host catches up.

    That rules out one-token tails, stop strings, aborts, and nearing max_model_len.
    """
    rng = random.Random(seed)
    shared = random_prompt(rng, 2 * BLOCK_SIZE)
    prompts = [random_prompt(rng, n) for n in (2, 4, 7, 13, 58)]
    prompts += [shared + random_prompt(rng, n) for n in (3, 5)]
    jobs = [Job([5, 6] * 5, dict(temperature=2, seed=seed, max_tokens=24))]
    jobs.append(greedy([7, 8] * 3, 24, logit_bias={7: 9.0, 8: 9.0}))
    for arrives, prompt in enumerate(prompts):
        params = random_params(rng)
        params.pop("stop", None)
        jobs.append(Job(prompt, params, arrives))
    return jobs


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


def start(models, case, **options):
    method, speculation, _ = CASES[case]
    if "model" in speculation:
        speculation = speculation | {"model": models(speculation["model"])}
        options |= {"max_num_batched_tokens": 60, "max_num_seqs": 5}
    options["per_request_spec_decode_metrics"] = "detailed"
    return drafting_engine(models, method, speculation, **options)


@pytest.fixture(scope="module")
def overlay(models, case):
    with start(models, case, steps=4) as engine:
        yield engine


def test_tokens_logprobs_and_counts_are_stocks(models, case, overlay):
    jobs = same_drafts_mix(list(CASES).index(case))
    with start(models, case, overlay="0", enforce_eager=True) as engine:
        expected = engine.run(jobs)
    run = overlay.run(jobs)
    assert_same(jobs, run, expected)
    assert run.stock_reasons <= {"prompt_logprobs"}
    assert run.counts["graph"] > 2 * run.counts["turns"]
    assert run.draft_counts == expected.draft_counts
    for key, completion in run.completions.items():
        assert completion.draft_metrics == expected.completions[key].draft_metrics
    assert any(completion.draft_metrics for completion in run.completions.values())
    low, high = CASES[case][2]
    assert low <= run.acceptance <= high


def test_greedy_output_is_that_without_speculation(models, case, overlay, stock):
    if case == "synthetic":
        pytest.skip("it accepts wrong drafts on purpose")
    jobs = random_mix(list(CASES).index(case), 8)
    for job in jobs:
        job.params |= {"temperature": 0, "n": 1}
    if (target := target_of(case)) == "dense":
        expected = stock.run(jobs)
    else:
        with Engine(models(target), overlay="0", enforce_eager=True) as engine:
            expected = engine.run(jobs)
    run = overlay.run(jobs)
    assert_same(jobs, run, expected)
    assert run.stock_reasons <= {"prompt_logprobs"}


def _count_draft_replays(llm, jobs):
    runner, replays = runner_of(llm), []
    graphs = runner.turns.graphs.drafter._graphs.values()
    for graph in graphs:
        graph.replay = lambda g=graph: (replays.append(g), type(g).replay(g))
    runner.draft_context = None  # Nothing else may draft.
    try:
        return run_jobs(llm, jobs), len(replays)
    finally:
        del runner.draft_context
        for graph in graphs:
            del graph.replay


def test_the_drafter_is_one_replay_a_step(overlay):
    jobs = [greedy([5 + i] * (2 + i), 6, arrives=i // 2) for i in range(5)]
    run, num_replays = overlay.call(_count_draft_replays, jobs)
    assert num_replays == run.counts["graph"] > 0


@pytest.mark.skipif(HAS_GPU, reason="only the host platform counts launches")
def test_launches_are_few_and_none_waits(overlay):
    jobs = [greedy([5] * 3, 24), greedy([6] * 9, 24)]
    counts = overlay.call(count_launches, jobs)
    assert counts["mixed_launches"] / counts["mixed_steps"] <= 10
    assert counts["waits"] == 0
    # Four graphs a step, and four more launches a turn: five a step, in a turn of four.
    assert counts["launches"] == 4 * (counts["steps"] + counts["turns"]) > 0
