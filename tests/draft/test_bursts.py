"""Bursts in which only the device knows how far each row has come."""

import math
import random

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import (
    BLOCK_SIZE,
    MAX_MODEL_LEN,
    Engine,
    Job,
    assert_same,
    core_of,
    run_jobs,
)
from tests.support.events import abort_at, count_kv_writes, preempt_at
from tests.support.mixes import greedy, random_prompt

STEPS, K = 3, 3
PROMPT = random_prompt(random.Random(1), 5)


def split_batches_as_if_large():
    from vllm_overlay.worker.graphs import draft, sample

    draft._RAGGED_ROWS = (3,)
    sample._MAX_HEAD_LOGITS = 4 * (K + 1)


def process_logits_as_if_short_of_memory():
    from vllm_overlay.worker.graphs import sample

    sample._FP32_SHARE = 0


@pytest.fixture(scope="module")
def accepting(models):
    """Every greedy draft is right, so each step gives K + 1 tokens."""
    copy, before = {"model": models("dense")}, split_batches_as_if_large
    with drafting_engine(
        models, "draft_model", copy, steps=STEPS, before=before
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def cramped(models):
    options = dict(num_gpu_blocks_override=11, logprobs_mode="processed_logprobs")
    options["before"] = process_logits_as_if_short_of_memory
    with drafting_engine(models, "draft_model", steps=STEPS, **options) as engine:
        yield engine


def check(engine, stock, jobs):
    run = engine.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.stock_reasons == set()
    return run


def test_a_chunk_holds_all_that_its_steps_accepted(accepting, stock):
    run = check(accepting, stock, [greedy(PROMPT, 33)])
    assert run.completions[0, 0].chunks == [1, 8, 12, 12]
    assert run.acceptance == 1


def test_max_tokens_at_every_position(accepting, stock):
    check(accepting, stock, [greedy(PROMPT, n, logprobs=1) for n in range(1, 15)])


def test_max_model_len_at_every_position(accepting, stock):
    prompt = random_prompt(random.Random(2), MAX_MODEL_LEN)
    jobs = [greedy(prompt[:-room], 50, logprobs=1) for room in range(1, 15)]
    run = check(accepting, stock, jobs)
    for (index, _), completion in run.completions.items():
        assert len(completion.token_ids) == index + 1


@pytest.mark.parametrize("unparked", [[], list(range(1, 9))], ids=["device", "host"])
def test_a_stop_at_every_position(accepting, stock, unparked):
    """The device knows eight stop ids of a request, and the host finds the rest."""
    tokens = stock.run([greedy(PROMPT, 14)]).completions[0, 0].token_ids
    jobs = [greedy(PROMPT, 30, stop_token_ids=[*unparked, token]) for token in tokens]
    run = check(accepting, stock, jobs)
    lengths = [len(completion.token_ids) for completion in run.completions.values()]
    assert len(set(lengths)) > 2 * (K + 1)
    steps = sum(math.ceil((length - 1) / (K + 1)) for length in lengths)
    assert run.counts["spec:drafts"] == steps


def test_a_row_that_stops_among_its_drafts_writes_no_more_kv(accepting, stock):
    prompt = random_prompt(random.Random(4), 3)
    tokens = stock.run([greedy(prompt, 3)]).completions[0, 0].token_ids
    job = greedy(prompt, 40, stop_token_ids=tokens[-1:])
    run, written = accepting.call(count_kv_writes, [job])
    assert run.counts["graph"] >= 2 * STEPS
    assert written == len(prompt) + 1 + K


@pytest.mark.parametrize("position", range(2, K + 3))
def test_blocks_are_cached_only_up_to_a_stop(accepting, stock, position):
    prompt = random_prompt(random.Random(position), 2 * BLOCK_SIZE - position)
    tokens = stock.run([greedy(prompt, position)]).completions[0, 0].token_ids
    check(accepting, stock, [greedy(prompt, 20, stop_token_ids=tokens[-1:])])
    run = check(accepting, stock, [greedy(prompt + tokens + PROMPT, 9, logprobs=3)])
    assert (run.counts["cache_hits"], run.acceptance) == (BLOCK_SIZE, 1)


def test_drafts_stay_right_over_chunks_and_cached_blocks(accepting, stock):
    prompt = random_prompt(random.Random(3), 60)
    first = check(accepting, stock, [greedy(PROMPT, 25), greedy(prompt, 25, arrives=1)])
    longer = prompt + first.completions[1, 0].token_ids
    second = check(accepting, stock, [greedy(longer, 9, logprobs=3)])
    assert second.counts["cache_hits"] == 5 * BLOCK_SIZE
    assert first.acceptance == second.acceptance == 1


@pytest.mark.parametrize("when", range(3))
def test_an_abort_with_turns_in_flight(accepting, stock, when):
    jobs = [greedy(PROMPT, 60), greedy(PROMPT[:3], 30), greedy([9, 9], 12, when + 1)]
    run, expected = accepting.call(abort_at, jobs, when), stock.run(jobs)
    assert (run.leaked_blocks, run.stock_reasons) == (0, set())
    for key in (1, 0), (2, 0):
        assert run.completions[key].token_ids == expected.completions[key].token_ids


@pytest.mark.parametrize("resets_cache", [False, True])
@pytest.mark.parametrize("when", range(3))
def test_preemption_with_turns_in_flight(cramped, stock, when, resets_cache):
    jobs = [greedy(PROMPT, n, frequency_penalty=1.0) for n in (4, 9, 22)]
    run = cramped.call(preempt_at, jobs, when, resets_cache)
    assert_same(jobs, run, stock.run(jobs))
    assert run.counts["preemptions"] > 0


def test_under_kv_pressure(cramped, stock):
    rng = random.Random(6)
    jobs = [greedy(random_prompt(rng, rng.randint(1, 16)), 50) for _ in range(5)]
    assert check(cramped, stock, jobs).counts["preemptions"] > 0


def test_a_shortage_of_blocks_shortens_the_burst_and_preempts_no_one(cramped, stock):
    """Each needs two blocks, drafts and all, but full bursts would ask for three."""
    jobs = [greedy([20 + i] * 6, 12) for i in range(5)]
    run = check(cramped, stock, jobs)
    assert run.counts["preemptions"] == 0
    assert run.counts["graph"] < STEPS * run.counts["turns"]


def _run_noting_unused_slots(llm, jobs):
    scheduler, unused = core_of(llm).scheduler, []

    def note(llm, step):
        for request in scheduler.running:
            [blocks] = scheduler.kv_cache_manager.get_block_ids(request.request_id)
            unused.append(len(blocks) * BLOCK_SIZE - request.num_tokens)

    return run_jobs(llm, jobs, note), max(unused)


def test_the_slots_of_rejected_drafts_are_given_back(cramped):
    run, most = cramped.call(_run_noting_unused_slots, [greedy(PROMPT, 90)])
    assert run.counts["spec:draft_tokens"] - run.counts["spec:accepted_tokens"] > 50
    assert most < 2 * STEPS * (K + 1) + BLOCK_SIZE


def test_the_distribution_is_the_targets_where_drafts_differ_from_stocks(cramped):
    """The tokens are as likely as their positions' distributions say they should be."""
    params = dict(temperature=2, top_k=3, logprobs=3, max_tokens=36, ignore_eos=True)
    jobs = [Job([30 + i], params | {"seed": i}, arrives=i) for i in range(12)]
    run = cramped.run(jobs)
    assert run.counts["preemptions"] > 0
    assert run.acceptance > 0.1
    excess = variance = 0
    for completion in run.completions.values():
        excess += completion.total_logprob
        for logprobs in completion.logprobs:
            mean = sum(math.exp(x) * x for x in logprobs)
            variance += sum(math.exp(x) * (x - mean) ** 2 for x in logprobs)
            excess -= mean
    assert abs(excess) < 3 * math.sqrt(variance)


JOBS = [greedy(PROMPT * 6, 40, logprobs=1), greedy(PROMPT[:3], 20, arrives=2)]


def test_sliding_windows(models):
    options = dict(target="sliding", steps=8)
    with Engine(models("sliding"), overlay="0", enforce_eager=True) as stock:
        copy = {"model": models("sliding")}
        with drafting_engine(models, "draft_model", copy, **options) as engine:
            assert check(engine, stock, JOBS).acceptance == 1


@pytest.mark.ranks(2)
def test_tensor_parallelism(models, stock):
    options = dict(tensor_parallel_size=2, max_num_seqs=2, steps=STEPS)
    copy = {"model": models("dense")}
    with drafting_engine(models, "draft_model", copy, **options) as engine:
        assert check(engine, stock, JOBS).acceptance == 1
