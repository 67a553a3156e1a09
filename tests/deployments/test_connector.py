"""vLLM's offloading connector saves and loads KV between bursts."""

import dataclasses
import random

import pytest

from tests.deployments.checks import assert_same_in_bursts
from tests.support.drafters import drafting_engine
from tests.support.engine import (
    BLOCK_SIZE,
    MAX_MODEL_LEN,
    Engine,
    assert_same,
    assert_same_output,
    core_of,
    read_gauge,
    run_jobs,
)
from tests.support.grammars import guided
from tests.support.mixes import greedy, random_mix, random_prompt

LOADED = "external_hits"


def offloading(**settings):
    return dict(
        kv_transfer_config={
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"cpu_bytes_to_use": 16 << 20} | settings,
        },
        num_gpu_blocks_override=13,  # So that a block is soon another request's.
        steps=6,
    )


EVERY_TOKEN = offloading(offload_prompt_only=False)


@pytest.fixture(scope="module")
def overlay(models):
    with Engine(models("dense"), **EVERY_TOKEN) as engine:
        yield engine


def from_the_cpus_cache(llm, jobs):
    assert llm.reset_prefix_cache()
    return run_jobs(llm, jobs)


def follow_ups(jobs, run):
    """Each conversation's next message. A wrong KV entry shows in its logprobs."""
    histories = (
        jobs[index].prompt + completion.token_ids
        for (index, _), completion in sorted(run.completions.items())
    )
    return [
        greedy([*history, 7], 8, logprobs=2)
        for history in histories
        if BLOCK_SIZE <= len(history) < MAX_MODEL_LEN - 9
    ]


def stopping_at(length, prompt_len, rng, stock):
    while True:
        prompt = random_prompt(rng, prompt_len)
        run = stock.run([greedy(prompt, length - prompt_len)])
        *before, last = run.completions[0, 0].token_ids
        if last not in before:
            return greedy(prompt, 60, stop_token_ids=[last])


@pytest.mark.release
def test_a_saved_block_holds_no_parked_position(overlay, stock):
    """A row parks on its last token, mid-burst, and never writes that token's KV."""
    rng, lengths = random.Random(0), [31, 32, 32, 33]
    jobs = [
        stopping_at(length, 20 + index, rng, stock)
        for index, length in enumerate(lengths)
    ]
    run = overlay.run(jobs)
    assert_same_in_bursts(jobs, run, stock.run(jobs))
    later = follow_ups(jobs, run)
    assert [len(job.prompt) - 1 for job in later] == lengths
    run = overlay.call(from_the_cpus_cache, later)
    assert_same_in_bursts(later, run, stock.run(later))
    assert run.counts[LOADED] == 16 + 16 + 16 + 32


def assert_mix_is_stocks(engine, stock, seed, is_greedy=False):
    jobs = [*random_mix(seed, 8), guided({"regex": "[a-z]{30}"}, [8] * 20, arrives=3)]
    # While this one runs, each turn opens with a step on vLLM's path.
    jobs.append(greedy([9] * 15, 3, arrives=5, logprob_token_ids=[5]))
    for job in jobs if is_greedy else ():
        job.params |= {"temperature": 0, "n": 1}
    run = engine.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    later = follow_ups(jobs, run)
    later = [dataclasses.replace(job, arrives=i) for i, job in enumerate(later)]
    loading = engine.call(from_the_cpus_cache, later)
    assert_same(later, loading, stock.run(later))
    assert loading.stock_reasons == set()
    return run.counts + loading.counts


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.release),
        *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(1, 5)),
    ],
)
def test_what_bursts_wrote_is_loaded_back(overlay, stock, seed):
    assert assert_mix_is_stocks(overlay, stock, seed)[LOADED] > 0


def _fences_when_idle(llm):
    scheduler = core_of(llm).scheduler
    return scheduler.sched_step_seq, scheduler.processed_step_seq


@pytest.mark.release
def test_an_early_token_frees_no_block_that_its_burst_writes(overlay):
    run = overlay.run([greedy([5, 6], 12)])
    assert run.completions[0, 0].chunks[:2] == [1, 5]
    scheduled, processed = overlay.call(_fences_when_idle)
    assert scheduled == processed > 0


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [
        pytest.param(offloading(), id="prompts"),
        pytest.param(offloading(store_trigger="on_preemption"), id="preemption"),
        pytest.param(
            EVERY_TOKEN | dict(tensor_parallel_size=2),
            id="two ranks",
            marks=pytest.mark.ranks(2),
        ),
    ],
)
def test_other_settings(models, stock, options):
    with Engine(models("dense"), **options) as engine:
        counts = assert_mix_is_stocks(engine, stock, 7)
    assert counts["preemptions"] > 0
    assert counts[LOADED] > 0


@pytest.mark.extended
def test_with_drafts(models, stock):
    with drafting_engine(models, "draft_model", **EVERY_TOKEN) as engine:
        counts = assert_mix_is_stocks(engine, stock, 2, is_greedy=True)
    assert counts["spec:accepted_tokens"] > 0
    assert counts[LOADED] > 0


@pytest.mark.extended
def test_with_a_sliding_window(models):
    options = EVERY_TOKEN | dict(num_gpu_blocks_override=26)
    with (
        Engine(models("sliding"), overlay="0") as stock,
        Engine(models("sliding"), **options) as engine,
    ):
        assert assert_mix_is_stocks(engine, stock, 2)[LOADED] > 0


@pytest.mark.extended
def test_another_connector_keeps_vllms_path(models, stock, tmp_path):
    config = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    jobs = [greedy([5, 6] * 10, 6)]
    with Engine(models("dense"), overlay="1", kv_transfer_config=config) as engine:
        assert engine.call(read_gauge) == {"connector": 0}
        assert_same_output(jobs, engine.run(jobs), stock.run(jobs))
    assert list(tmp_path.glob("*/*.safetensors"))
