"""Micro-batches on two ranks give the unsplit tokens, and cost no graph."""

import random

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same, assert_same_output, run_jobs
from tests.support.mixes import greedy, random_prompt

pytestmark = pytest.mark.ranks(2)

SPLITTING = dict(
    tensor_parallel_size=2,
    dbo_decode_token_threshold=4,
    dbo_prefill_token_threshold=12,
    steps=3,
)
SMALL_GRAPHS = {"max_prefill_cudagraph_capture_tokens": 16}
_rng = random.Random(0)
JOBS = [
    greedy(random_prompt(_rng, length), 14, arrives, logprobs=1)
    for length, arrives in [(5, 0), (3, 0), (2, 0), (70, 2), (4, 3), (30, 5)]
]


def outcomes(run):
    return {name[7:]: n for name, n in run.counts.items() if name.startswith("ubatch:")}


@pytest.mark.parametrize("method", [None, "eagle3"])
def test_bursts_and_graphs_stay_and_larger_steps_are_split(models, stock, method):
    options = SPLITTING | dict(enable_dbo=True, compilation_config=SMALL_GRAPHS)
    with (
        drafting_engine(models, method, **options)
        if method
        else Engine(models("dense"), **options)
    ) as engine:
        run = engine.run(JOBS)
    assert_same(JOBS, run, stock.run(JOBS))
    assert run.stock_reasons == {"num_tokens"}
    assert run.counts["graph"] > 2 * run.counts["turns"]
    assert outcomes(run) == {
        "graph": run.counts["graph"],
        "split": run.counts["stock:num_tokens"],
    }


def _run_noting_slices(llm, jobs):
    def watch(worker):
        ubatches = worker.model_runner.ubatch_runner
        run, worker.seen = ubatches.run, []

        def noting(model, inputs, state):
            worker.seen.append(
                [
                    next(iter(context.attn_metadata.values()))
                    .query_start_loc.diff()
                    .tolist()
                    for context in state.forward_contexts
                ]
            )
            return run(model, inputs, state)

        ubatches.run = noting

    llm.collective_rpc(watch)
    return run_jobs(llm, jobs), llm.collective_rpc(lambda worker: worker.seen)[0]


def test_with_no_graphs_decodes_are_split_between_their_drafts(models, stock):
    jobs = [greedy([5 + i, 6], 9) for i in range(9)]
    options = SPLITTING | dict(
        overlay="1", enable_dbo=True, enforce_eager=True, max_num_seqs=9
    )
    with drafting_engine(models, "ngram", **options) as engine:
        run, query_lens = engine.call(_run_noting_slices, jobs)
    assert_same_output(jobs, run, stock.run(jobs))
    assert [[4] * 4, [4] * 5] in query_lens
    assert outcomes(run)["split"] == len(query_lens)


def _run_with_a_fault(llm, jobs):
    def plant(worker):
        from vllm.v1.worker.ubatching import dbo_current_ubatch_id

        def fail(*args):
            if dbo_current_ubatch_id() == 1:
                raise ArithmeticError("planted")

        worker.model_runner.model.model.layers[1].register_forward_pre_hook(fail)

    llm.collective_rpc(plant)
    run_jobs(llm, jobs)


def test_three_micro_batches_and_then_an_error_in_one(models, stock):
    options = SPLITTING | dict(overlay="1", ubatch_size=3, enforce_eager=True)
    with Engine(models("dense"), **options) as engine:
        run = engine.run(JOBS)
        assert_same_output(JOBS, run, stock.run(JOBS))
        assert outcomes(run).keys() == {
            "split",
            "decode_threshold",
            "prefill_threshold",
        }
        with pytest.raises(RuntimeError, match="Microbatch 1 of 3 failed"):
            engine.call(_run_with_a_fault, [greedy([9] * 20, 2)])


def _make_tokens_costly(llm):
    def set_costs(worker):
        verifier = worker.model_runner.adaptive_verification
        verifier.set_cost_curves([(1, 1.0), (8, 1.0)], [(1, 1.0), (48, 48.0)])

    llm.collective_rpc(set_costs)


def test_adaptive_verification_is_split_only_past_its_drafts(models, stock):
    adaptive = {"enable_adaptive_verification": True}
    options = SPLITTING | dict(enable_dbo=True, compilation_config=SMALL_GRAPHS)
    with drafting_engine(models, "eagle3", adaptive, overlay="1", **options) as engine:
        engine.call(_make_tokens_costly)
        run = engine.run(JOBS)
    assert_same_output(JOBS, run, stock.run(JOBS))
    assert outcomes(run)["split"] > 1
    assert run.counts["spec:verified_tokens"] < run.counts["spec:draft_tokens"]
