"""Hybrids on CUDA's path, where layers find their states otherwise than on the host."""

import random

import pytest

from tests.hybrid.engines import MTP, hybrid_engine
from tests.null_gpu.build import environment, why_unavailable
from tests.support.engine import assert_same, run_jobs, runner_of
from tests.support.mixes import greedy, random_prompt

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason="no null GPU")
BLOCK_SIZE, STEPS = 64, 4


def skip_flashinfers_prompt_kernels():
    """They take over a minute to compile, and only vLLM's own steps run them."""
    from flashinfer import gdn_prefill

    def skip(v, initial_state, output_final_state, **_):
        return (v, initial_state) if output_final_state else v

    gdn_prefill.chunk_gated_delta_rule = skip


def on_h100(hybrids, name, drafts=None, **options):
    options |= dict(env=environment("h100"), is_spawned=True, steps=STEPS)
    options |= dict(max_num_seqs=4, max_num_batched_tokens=128, max_logprobs=1)
    options["before"] = skip_flashinfers_prompt_kernels
    return hybrid_engine(hybrids, name, drafts, **options)


def _count_launches(llm, jobs):
    """In each step of the turns between the first and the last."""
    from tests.null_gpu.driver import counts

    marks = []
    run_jobs(llm, jobs, lambda *_: marks.append(counts().launches))
    return (marks[7] - marks[3]) / (4 * STEPS)


def _describe(llm):
    runner = runner_of(llm)
    return type(runner.model).__module__, runner.cache_config.mamba_block_size


@pytest.mark.parametrize(
    "drafts",
    [
        pytest.param(None, marks=pytest.mark.extended, id="plain"),
        pytest.param(MTP, marks=pytest.mark.release, id="mtp"),
    ],
)
def test_qwen3_5_bursts_with_stocks_tokens(hybrids, drafts):
    """Rows cross a boundary and park, and a later one resumes from a cached state."""
    if drafts:  # A hash drafts no token rightly.
        drafts = drafts | {"rejection_sample_method": "synthetic"}
        drafts["synthetic_acceptance_length"] = 2.0
    prompt = random_prompt(random.Random(0), BLOCK_SIZE + 9)
    lengths = {BLOCK_SIZE - 5: 20, BLOCK_SIZE - 2: 7, BLOCK_SIZE + 5: 3}
    jobs = [greedy(prompt[:n], count, logprobs=1) for n, count in lengths.items()]
    jobs.append(greedy(prompt, 9, arrives=40, logprobs=1))
    for seed, job in enumerate(jobs):
        job.params["seed"] = seed
    with on_h100(hybrids, "qwen3.5-wide", drafts) as engine:
        assert engine.call(_describe) == (
            "vllm.models.qwen3_5.nvidia.model",
            BLOCK_SIZE,
        )
        run = engine.run(jobs)
        launches = engine.call(_count_launches, [greedy([7, 8], 120)])
    options = dict(overlay="0", enforce_eager=True)
    with on_h100(hybrids, "qwen3.5-wide", drafts, **options) as stock:
        expected = stock.run(jobs)
    assert_same(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    assert run.stock_reasons == {"no_ragged_graphs"}
    assert run.counts["cache_hits"] >= BLOCK_SIZE
    assert len(set(run.completions[0, 0].token_ids)) > 10
    assert 3 <= launches <= 5 + bool(drafts)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["qwen3.5-moe", "nemotron-h", "falcon-h1", "lfm2"])
def test_the_other_families_capture_and_burst(hybrids, name):
    with on_h100(hybrids, name, moe_backend="triton") as engine:
        run = engine.run([greedy([7, 8, 9] * 20, 12), greedy([9], 3, arrives=1)])
    assert run.counts["graph"] > 2 * run.counts["turns"]
    assert run.stock_reasons == {"no_ragged_graphs"}
