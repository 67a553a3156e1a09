"""Hybrids beside other features, and those that keep vLLM's own path."""

import pytest

from tests.conftest import HAS_GPU
from tests.hybrid.engines import MTP, NGRAM, hybrid_engine
from tests.media.prompts import image
from tests.support.drafters import drafting_engine
from tests.support.engine import assert_same, runner_of
from tests.support.grammars import SCHEMAS
from tests.support.mixes import greedy

pytestmark = [
    pytest.mark.extended,
    pytest.mark.skipif(HAS_GPU, reason="recurrent kernels are not batch-invariant"),
]


def check(hybrids, jobs, name, drafts=None, **options):
    with hybrid_engine(hybrids, name, drafts, steps=4, **options) as engine:
        run = engine.run(jobs)
    options |= dict(overlay="0", enforce_eager=True, tensor_parallel_size=1)
    with hybrid_engine(hybrids, name, drafts, **options) as stock:
        assert_same(jobs, run, stock.run(jobs))
    assert run.counts["graph"] > run.counts["turns"]
    return run


def test_an_image_and_a_grammar_with_mtp(hybrids):
    from vllm.sampling_params import StructuredOutputsParams

    grammar = StructuredOutputsParams(json=SCHEMAS[2])
    jobs = [
        greedy(image(0), 24, logprobs=1),
        greedy([7] * 9, 24, 1, structured_outputs=grammar, ignore_eos=False),
        greedy([8] * 14, 5, 2, logprobs=1),
    ]
    run = check(hybrids, jobs, "qwen3.5", MTP)
    assert run.stock_reasons == {"no_ragged_graphs"}


@pytest.mark.parametrize(
    ("name", "method"), [("nemotron-h", "mtp"), ("qwen3.5", "dflash_sliding")]
)
def test_other_drafters(hybrids, name, method):
    """Wrong drafts are accepted on purpose, so the tokens compare the drafts too."""
    drafts = {
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2.5,
    }
    jobs = [greedy([7 + i] * (9 + i), 24 - 5 * i, seed=i, logprobs=1) for i in range(4)]
    runs = []
    for options in dict(steps=4), dict(overlay="0", enforce_eager=True):
        options["language_model_only"] = name == "qwen3.5"
        with drafting_engine(hybrids, method, drafts, name, **options) as engine:
            runs.append(engine.run(jobs))
    assert_same(jobs, *runs)
    assert runs[0].draft_counts == runs[1].draft_counts
    assert runs[0].acceptance > 0.3


@pytest.mark.ranks(2)
def test_tensor_parallelism(hybrids):
    jobs = [greedy([7, 8, 9] * 4, 24, logprobs=1), greedy([9] * 20, 3, 1, logprobs=1)]
    check(hybrids, jobs, "falcon-h1", tensor_parallel_size=2, max_num_seqs=2)


def _why_no_bursts(llm):
    return runner_of(llm).capabilities.why_none


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("olmo", {"load_format": "dummy"}, "model_type"),
        ("nemotron-h", {"use_replayssm": True}, "kv_cache_type"),
        ("lfm2", {"drafts": NGRAM | {"num_speculative_tokens": 16}}, "kv_cache_type"),
    ],
    ids=["another-layer", "replayssm", "a-block-of-drafts"],
)
def test_what_no_adapter_serves_has_a_reason(hybrids, name, options, reason):
    options = dict(overlay="1", max_num_seqs=1, **options)
    with hybrid_engine(hybrids, name, **options) as engine:
        assert engine.call(_why_no_bursts) == reason
