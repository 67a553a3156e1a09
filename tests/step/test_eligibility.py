"""What the fast path is not known to handle runs on vLLM's own path, and is counted."""

from pathlib import Path

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import (
    Engine,
    assert_same,
    assert_same_output,
    core_of,
    read_gauge,
)
from tests.support.grammars import guided
from tests.support.mixes import greedy, random_mix
from vllm_overlay.reasons import Reason, Scope, markdown_table

ROOT = Path(__file__).parents[2]
JOBS = [greedy([5, 6, 7] * 3, 12), greedy([9, 8], 20, arrives=1, logprobs=1)]


@pytest.fixture(scope="module")
def overlay(models):
    sizes = {"decode_cudagraph_capture_request_sizes": [1, 2, 4]}
    with Engine(
        models("dense"), steps=4, max_logprobs=30, compilation_config=sizes
    ) as engine:
        yield engine


def test_an_unknown_sampling_parameter_takes_vllms_path(overlay, stock):
    jobs = [greedy([9, 8], 30), greedy([7], 4, arrives=2, logprob_token_ids=[5, 6])]
    run = overlay.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.stock_reasons == {"sampling_parameter"}


@pytest.mark.parametrize(
    ("method", "executor"), [(None, "uni"), ("draft_model", "uni"), (None, "mp")]
)
def test_the_others_still_burst_beside_one_on_vllms_path(models, method, executor):
    odd = [
        greedy([7, 8], 25, logprob_token_ids=[5, 6]),
        greedy([9] * 50, 9, arrives=3, logprobs=25, stop_token_ids=[*range(99)]),
        guided({"regex": "[a-z]{12}"}, arrives=1, logprobs=22),
        # xgrammar lacks this, so its masks come from the scheduler.
        guided(
            {
                "json": {
                    "items": {"type": "integer", "multipleOf": 7},
                    "type": "array",
                    "minItems": 9,
                }
            },
            logprobs=1,
        ),
    ]
    jobs = [*odd, greedy([9, 8], 30, logprobs=3), *random_mix(7, 8)]
    for job in jobs if method else ():
        job.params |= {"temperature": 0, "n": 1}
    with Engine(models("dense"), overlay="0", max_logprobs=30) as engine:
        expected = engine.run(jobs)
    options = dict(steps=4, max_logprobs=30, num_gpu_blocks_override=13)
    options["distributed_executor_backend"] = executor
    with (
        drafting_engine(models, method, **options)
        if method
        else Engine(models("dense"), **options)
    ) as engine:
        run = engine.run(jobs)
    assert_same(jobs, run, expected)
    assert run.counts["preemptions"] > 0
    odd_chunks, other_chunks = (run.completions[i, 0].chunks for i in (3, 4))
    assert len(other_chunks) < len(odd_chunks)
    assert "structured_output" in run.stock_reasons


def test_more_logprobs_than_any_graph_has(overlay):
    run = overlay.run([greedy([9, 8], 5, logprobs=25)])
    assert [len(position) for position in run.completions[0, 0].logprobs] == [25] * 5
    assert run.counts["stock:many_logprobs"] == 5


def test_a_batch_past_the_largest_graph(overlay, stock):
    jobs = [greedy([5 + i], 4 + 3 * i) for i in range(7)]
    run = overlay.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert "batch_size" in run.stock_reasons


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("no_full_graphs", {"enforce_eager": True}),
        ("sync_scheduling", {"async_scheduling": False}),
        (
            "speculation",
            {"speculative_config": {"method": "suffix", "num_speculative_tokens": 2}},
        ),
        ("custom_sampler", {"logits_processors": ["tests.support.custom:Unchanged"]}),
        ("custom_worker", {"worker_cls": "tests.support.custom.Worker"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configuration(models, stock, reason, options):
    with Engine(models("dense"), overlay="1", steps=4, **options) as engine:
        assert engine.call(read_gauge) == {reason: 0}
        run = engine.run(JOBS)
    assert_same_output(JOBS, run, stock.run(JOBS))
    others = (
        {"no_ragged_graphs"} if reason in ("custom_worker", "speculation") else set()
    )
    assert (run.counts["graph"], run.stock_reasons) == (0, {reason} | others)


def _scheduler_name(llm):
    return type(core_of(llm).scheduler).__name__


def test_a_users_scheduler_is_used_as_it_is(models, stock):
    with Engine(
        models("dense"), overlay="1", scheduler_cls="tests.support.custom.Scheduler"
    ) as engine:
        assert_same_output(JOBS, engine.run(JOBS), stock.run(JOBS))
        assert engine.call(_scheduler_name) == "Scheduler"


def test_switched_off_it_is_stock(stock):
    assert stock.call(_scheduler_name) == "AsyncScheduler"
    assert stock.run(JOBS).counts["turns"] == 0


def test_the_docs_explain_every_reason():
    docs = (ROOT / "docs/support.md").read_text()
    assert len(Reason) > 20
    stale = [scope for scope in Scope if markdown_table(scope) not in docs]
    assert stale == [], "Copy in the tables from `python -m vllm_overlay.reasons`."
