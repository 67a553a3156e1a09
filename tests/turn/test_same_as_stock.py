"""A client cannot tell the overlay from stock, except by speed."""

import random

import pytest

from tests.support.engine import (
    BLOCK_SIZE,
    MAX_MODEL_LEN,
    Engine,
    Job,
    assert_same,
)
from tests.support.events import abort_at, count_kv_writes, preempt_at, run_with_limits
from tests.support.mixes import greedy, random_mix, random_prompt, sparse_mix
from tests.support.models import EOS

STEPS = 4
PROMPT = random_prompt(random.Random(1), 10)


@pytest.fixture(scope="module")
def overlay(models):
    with Engine(models("dense"), steps=STEPS) as engine:
        yield engine


@pytest.fixture(scope="module")
def cramped(models):
    """Room for little more than one request of full length."""
    with Engine(models("dense"), steps=7, num_gpu_blocks_override=11) as engine:
        yield engine


def check(engine, stock, jobs, *limits):
    run = engine.call(run_with_limits, jobs, *limits) if limits else engine.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.stock_reasons <= {"prompt_logprobs"}
    return run


@pytest.mark.parametrize("seed", range(8))
def test_random_mixes(overlay, stock, seed):
    limits = (48, [1, 2, 3, 5, 8], seed) if seed % 2 else ()
    check(overlay, stock, random_mix(seed), *limits)


@pytest.mark.parametrize("seed", range(6))
def test_sparse_mixes_with_small_steps_and_changing_bursts(overlay, stock, seed):
    check(overlay, stock, sparse_mix(seed), 16, [1, 2, 3, 5], seed)


def test_a_step_in_which_no_row_samples(overlay, stock):
    """One row has parked in the turn before, and the other's prompt goes on."""
    stops = dict(ignore_eos=False, min_tokens=1, logit_bias={EOS: 99.0}, logprobs=0)
    jobs = [greedy(PROMPT[:3], 20, **stops), greedy(4 * PROMPT[::-1], 4, arrives=1)]
    run = check(overlay, stock, jobs, 16, [3])
    assert run.completions[0, 0].token_ids[1:] == [EOS]


@pytest.mark.parametrize("seed", range(100, 105))
def test_random_mixes_under_kv_pressure(cramped, stock, seed):
    rng = random.Random(seed)
    growing = [greedy(random_prompt(rng, rng.randint(1, 16)), 60) for _ in range(4)]
    assert (
        check(cramped, stock, growing + random_mix(seed, 6)).counts["preemptions"] > 0
    )


@pytest.mark.parametrize(
    "options",
    [
        dict(steps=1),
        dict(steps=32),
        dict(steps="auto"),
        dict(steps=3, async_scheduling_depth=4, num_gpu_blocks_override=14),
        dict(steps=5, scheduling_policy="priority", enable_prefix_caching=False),
        dict(steps=3, max_num_seqs=5, compilation_config={"cudagraph_mode": "FULL"}),
    ],
    ids=str,
)
def test_other_settings(models, stock, options):
    with Engine(models("dense"), **options) as engine:
        check(engine, stock, random_mix(200))


def test_max_tokens_at_every_position(overlay, stock):
    check(
        overlay, stock, [greedy(PROMPT, n, logprobs=1) for n in range(1, 2 * STEPS + 2)]
    )


def test_max_model_len_at_every_position(overlay, stock):
    prompt = random_prompt(random.Random(2), MAX_MODEL_LEN)
    jobs = [greedy(prompt[:-room], 50) for room in range(1, 2 * STEPS + 2)]
    run = check(overlay, stock, jobs)
    for (index, _), completion in run.completions.items():
        assert len(completion.token_ids) == index + 1


def sampled(prompt, **params):
    return Job(
        prompt, dict(temperature=1.8, seed=5, max_tokens=24, logprobs=2) | params
    )


def test_stop_token_at_every_position(overlay, stock):
    tokens = stock.run([sampled(PROMPT)]).completions[0, 0].token_ids[: 2 * STEPS + 1]
    run = check(
        overlay, stock, [sampled(PROMPT, stop_token_ids=[token]) for token in tokens]
    )
    lengths = {len(completion.token_ids) for completion in run.completions.values()}
    assert lengths == set(range(1, len(tokens) + 1))


def test_stop_string_at_every_position(overlay, stock):
    words = dict(allowed_token_ids=list(range(300, 500)))  # Each is two letters.
    text = stock.run([sampled(PROMPT, **words)]).completions[0, 0].text
    stops = [text[end - 3 : end] for end in range(3, 4 * STEPS + 4, 2)]
    run = check(overlay, stock, [sampled(PROMPT, stop=stop, **words) for stop in stops])
    lengths = {len(completion.token_ids) for completion in run.completions.values()}
    assert lengths == set(range(2, len(stops) + 2))


def test_repetition_is_detected_inside_a_burst(overlay, stock):
    from vllm.sampling_params import RepetitionDetectionParams

    limits = [
        RepetitionDetectionParams(max_pattern_size=1, min_count=n) for n in range(2, 8)
    ]
    jobs = [
        greedy(PROMPT, 20, allowed_token_ids=[9], repetition_detection=x)
        for x in limits
    ]
    run = check(overlay, stock, jobs)
    assert {c.finish[0] for c in run.completions.values()} == {"repetition"}


@pytest.mark.parametrize("when", range(5))
def test_an_abort_with_turns_in_flight_harms_no_other_request(overlay, stock, when):
    jobs = [
        greedy(PROMPT, 40),
        greedy(PROMPT[:5], 20),
        greedy(PROMPT[2:], 12, when + 1),
    ]
    run, expected = overlay.call(abort_at, jobs, when), stock.run(jobs)
    assert run.leaked_blocks == 0
    assert run.counts["graph"] > 0
    for key in (1, 0), (2, 0):
        assert run.completions[key].token_ids == expected.completions[key].token_ids


@pytest.mark.parametrize("resets_cache", [False, True])
@pytest.mark.parametrize("when", range(4))
def test_preemption_with_a_stop_at_every_position_in_flight(
    overlay, stock, when, resets_cache
):
    tokens = stock.run([sampled(PROMPT[:5])]).completions[0, 0].token_ids
    jobs = [sampled(PROMPT[:5], stop_token_ids=[token]) for token in tokens[3:10]]
    jobs.append(sampled(PROMPT[:5], frequency_penalty=1.0))
    run = overlay.call(preempt_at, jobs, when, resets_cache)
    assert_same(jobs, run, stock.run(jobs))
    assert run.counts["preemptions"] > 0


@pytest.mark.parametrize("position", range(1, STEPS + 3))
def test_a_stop_on_a_blocks_last_slot_caches_no_unwritten_kv(overlay, stock, position):
    """The stop token fills the block, but no step ever computed its KV."""
    prompt = random_prompt(random.Random(position), 2 * BLOCK_SIZE - position)
    tokens = (
        stock.run([sampled(prompt, max_tokens=position)]).completions[0, 0].token_ids
    )
    assert tokens.index(tokens[-1]) == position - 1
    check(
        overlay, stock, [sampled(prompt, stop_token_ids=tokens[-1:]), greedy(PROMPT, 9)]
    )

    extension = [greedy(prompt + tokens + PROMPT[:3], 6, logprobs=3)]
    assert check(overlay, stock, extension).counts["cache_hits"] == BLOCK_SIZE


def test_blocks_filled_by_a_burst_are_cached(overlay, stock):
    prompt = random_prompt(random.Random(3), 5)
    tokens = check(overlay, stock, [greedy(prompt, 30)]).completions[0, 0].token_ids
    run = check(overlay, stock, [greedy(prompt + tokens, 6, logprobs=3)])
    assert run.counts["cache_hits"] == 2 * BLOCK_SIZE


def test_a_first_token_leaves_before_its_burst_ends(overlay, stock):
    run = check(overlay, stock, [greedy(PROMPT, 16), greedy(PROMPT[:4], 8, arrives=3)])
    assert run.completions[1, 0].chunks == [1, STEPS - 1, STEPS]
    # The arrival neither ended the other request's burst nor split its chunk.
    assert run.completions[0, 0].chunks == [1, STEPS - 1, STEPS, STEPS, STEPS]


def test_a_parked_row_writes_no_kv_even_in_queued_turns(overlay, stock):
    prompt = random_prompt(random.Random(4), 3)
    tokens = stock.run([sampled(prompt)]).completions[0, 0].token_ids
    run, written = overlay.call(
        count_kv_writes, [sampled(prompt, stop_token_ids=[tokens[1]])]
    )
    assert run.counts["graph"] >= 2 * STEPS - 1
    assert written == len(prompt) + 1


def test_a_shortage_of_blocks_shortens_the_burst_and_preempts_no_one(models, stock):
    rng = random.Random(5)
    # The second fits only if it waits for the blocks that the first gives back.
    jobs = [greedy(random_prompt(rng, 97), 4), greedy(random_prompt(rng, 9), 20)]
    options = dict(num_gpu_blocks_override=9, max_num_batched_tokens=128)
    with Engine(models("dense"), steps=32, **options) as engine:
        run = check(engine, stock, jobs)
    assert run.completions[1, 0].chunks[:2] == [1, BLOCK_SIZE - 9]
