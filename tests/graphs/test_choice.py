"""Which graph a batch gets, and that it computes there what it would eagerly."""

import random
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.engine import (
    BLOCK_SIZE,
    MAX_MODEL_LEN,
    Engine,
    assert_same_output,
    runner_of,
)
from tests.support.forwards import Row, run_noting_forwards
from tests.support.mixes import greedy, random_prompt

K = 3
NGRAM = {"method": "ngram", "num_speculative_tokens": K}
SERVERS = {
    "plain": ("dense", {}),
    "drafts": ("dense", {"speculative_config": NGRAM}),
    "dynamic_drafts": (
        "dense",
        {
            "speculative_config": NGRAM
            | {"num_speculative_tokens_per_batch_size": [(1, 2, K), (3, 8, 1)]}
        },
    ),
}


def lookalikes(seed, num_jobs=10):
    """Prompts whose steps have the shapes of decodes, or just miss them."""
    rng = random.Random(seed)
    shared = random_prompt(rng, 2 * BLOCK_SIZE)
    jobs = [greedy(shared, 2)]
    for _ in range(num_jobs):
        prompt = rng.choice(
            [
                random_prompt(rng, rng.choice([1, 1, 2, K + 1])),
                shared + random_prompt(rng, rng.choice([0, 1, 1, 2, K + 1])),
                random_prompt(rng, 48 + rng.choice([1, K + 1])),  # in two chunks
                random_prompt(rng, MAX_MODEL_LEN - rng.randint(1, 6)),
            ]
        )
        jobs.append(greedy(prompt, rng.randint(1, 8), rng.randrange(2, 30), logprobs=1))
    return jobs


def assert_only_decodes_get_decode_graphs(forwards):
    for rows, graph in forwards:
        if graph == "decode":
            assert all(row.computes_as_decode for row in rows), rows
            assert len({row.new_tokens + row.drafts for row in rows}) == 1, rows


@pytest.fixture(scope="module")
def eager(models):
    with Engine(models("dense"), overlay="0", enforce_eager=True) as engine:
        yield engine


@pytest.fixture(scope="module", params=SERVERS)
def overlay(request, models):
    name, options = SERVERS[request.param]
    mode = "1" if request.param == "dynamic_drafts" else "strict"
    with Engine(models(name), mode, steps=3, **options) as engine:
        engine.kind = request.param
        yield engine


@pytest.mark.parametrize("seed", range(3))
def test_every_batch_has_a_graph_that_agrees_with_eager(overlay, eager, seed):
    jobs = lookalikes(seed)
    run, forwards = overlay.call(run_noting_forwards, jobs)
    assert_same_output(jobs, run, eager.run(jobs))
    assert_only_decodes_get_decode_graphs(forwards)
    assert {forward.graph for forward in forwards} | {"decode"} == {"decode", "ragged"}
    assert run.stock_reasons == {overlay.kind} & {"dynamic_drafts"}


def _mla_prefills(llm, forwards):
    """Its kernels need a GPU, so this makes only its metadata builder's choice."""
    from vllm.v1.attention.backends.utils import split_decodes_and_prefills

    counts = []
    for rows, _ in forwards:
        lens = [row.new_tokens + row.drafts for row in rows]
        metadata = SimpleNamespace(
            max_query_len=max(lens),
            num_reqs=len(rows),
            num_actual_tokens=sum(lens),
            query_start_loc_cpu=torch.tensor([0, *lens]).cumsum(0),
        )
        threshold = runner_of(llm).decode_query_len
        counts.append(split_decodes_and_prefills(metadata, threshold, True)[1])
    return counts


def test_mla_sees_only_decodes_in_a_decode_graph(overlay):
    prefix = [320] * BLOCK_SIZE
    jobs = [greedy([*prefix, 9], 20), greedy([*prefix, 8], 2, arrives=3)]
    _, forwards = overlay.call(run_noting_forwards, jobs)
    graphed = [forward for forward in forwards if forward.graph == "decode"]
    assert overlay.call(_mla_prefills, graphed) == [0] * len(graphed)
    if overlay.kind != "dynamic_drafts":
        assert any(row.in_prompt for rows, _ in graphed for row in rows)


def first_forward(engine, prompt):
    return engine.call(run_noting_forwards, [greedy(prompt, 8)])[1][0]


@pytest.mark.parametrize("length", [1, K + 1])
def test_a_fresh_prompt_of_a_decodes_length_is_ragged(overlay, length):
    assert first_forward(overlay, [300] * length) == (
        [Row(length, 0, 0, True)],
        "ragged",
    )


@pytest.mark.parametrize(
    ("tail", "graph"),
    [(1, "decode"), (2, "ragged"), (K + 1, "ragged"), (BLOCK_SIZE, "ragged")],
)
def test_a_tail_over_a_cached_prefix(overlay, tail, graph):
    prefix, other = [301] * BLOCK_SIZE, greedy([302], 40)
    overlay.run([greedy([*prefix, 9], 1)])
    jobs = [other, greedy(prefix + [303 + tail] * tail, 8, arrives=3)]
    _, forwards = overlay.call(run_noting_forwards, jobs)
    [(rows, found)] = [
        f for f in forwards if any(row.in_prompt and row.context for row in f.rows)
    ]
    # Beside a decode, vLLM pads a one-token tail with placeholders, unless K varies.
    drafts = K if overlay.kind == "drafts" and tail == 1 else 0
    assert Row(tail, drafts, BLOCK_SIZE, True) in rows
    assert found == ("ragged" if overlay.kind == "dynamic_drafts" else graph)


def _run_as_if_context_parallel(llm, jobs):
    """That needs MLA, so the runner claims it only while it classes a batch."""
    runner = runner_of(llm)

    def gather(*args, **kwargs):
        with patch.object(runner, "pcp_manager", object()):
            return type(runner).gather_batch_req_state(runner, *args, **kwargs)

    runner.gather_batch_req_state = gather
    return run_noting_forwards(llm, jobs)[1][0]


def test_prefill_context_parallelism_keeps_a_tail_off_decode_graphs(overlay):
    prefix = [310] * BLOCK_SIZE
    overlay.run([greedy([*prefix, 9], 1)])
    rows, graph = overlay.call(_run_as_if_context_parallel, [greedy([*prefix, 8], 2)])
    assert (rows[0].computes_as_decode, graph) == (True, "ragged")


def _dummy_graphs(llm):
    from vllm.v1.core.sched.output import SchedulerOutput

    runner, found = runner_of(llm), {}
    for shape in runner.cudagraph_manager.graphs:
        if query_len := shape.uniform_token_count:
            dummy = SchedulerOutput.make_empty()
            dummy.num_scheduled_tokens = {
                str(i): query_len for i in range(shape.num_reqs)
            }
            dummy.total_num_scheduled_tokens = shape.num_tokens
            _, uniform_len = runner.gather_batch_req_state(dummy, dummy_run=True)
            found[shape] = runner.cudagraph_manager.dispatch(
                shape.num_reqs, shape.num_tokens, uniform_len, 0
            )
    return [(shape == other) for shape, other in found.items()]


def test_a_dummy_batch_gets_the_graph_captured_at_its_shape(overlay):
    assert set(overlay.call(_dummy_graphs)) == {True}


def _run_noting_mamba_metadata(llm, jobs):
    state, prefill_counts = runner_of(llm).model_state, []
    prepare_attn = state.prepare_attn

    def noting(*args, **kwargs):
        metadata = prepare_attn(*args, **kwargs)
        prefill_counts.append(
            max(
                m.num_prefills for m in metadata.values() if "Mamba" in type(m).__name__
            )
        )
        return metadata

    state.prepare_attn = noting
    return *run_noting_forwards(llm, jobs), prefill_counts


def test_a_mamba_hybrid_sees_only_decodes_in_a_graph(models):
    jobs = [greedy([7] * 49, 2), *lookalikes(0, 5)]
    jobs += [greedy([8], 3, arrives=60), greedy([9] * 49, 2, arrives=70)]
    with Engine(models("mamba"), overlay="0", enforce_eager=True) as engine:
        expected = engine.run(jobs)
    # A custom scheduler turns bursts off, so vLLM builds every step's metadata.
    options = {"scheduler_cls": "vllm.v1.core.sched.async_scheduler.AsyncScheduler"}
    with Engine(models("mamba"), overlay="1", **options) as engine:
        run, forwards, prefill_counts = engine.call(_run_noting_mamba_metadata, jobs)
    assert_same_output(jobs, run, expected)
    assert_only_decodes_get_decode_graphs(forwards)
    for (rows, graph), num_prefills in zip(forwards, prefill_counts, strict=True):
        assert graph == "none" or (graph, num_prefills) == ("decode", 0), rows
    assert ([Row(1, 0, 48, True)], "decode") in forwards
    assert ([Row(1, 0, 0, True)], "none") in forwards
    assert run.stock_reasons == {"custom_scheduler", "no_ragged_graphs"}
