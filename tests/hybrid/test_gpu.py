"""Hybrids on their real kernels, most of which are not batch-invariant."""

import importlib.util
import random

import pytest

from tests.hybrid.engines import MTP, hybrid_engine, regrets_in_transformers
from tests.support.mixes import greedy, random_prompt


def _block_size(llm):
    return llm.llm_engine.vllm_config.cache_config.mamba_block_size


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "drafts"),
    [
        ("qwen3.5-wide", None),
        ("qwen3.5-wide", MTP),
        ("nemotron-h", None),
        ("lfm2", None),
    ],
    ids=["qwen3.5", "qwen3.5-mtp", "nemotron-h", "lfm2"],
)
def test_bursts_sample_what_transformers_scores_highest(hybrids, name, drafts):
    """Rows cross a boundary and park. Later ones resume from the states they left."""
    rng, options = random.Random(0), dict(max_num_batched_tokens=256, max_model_len=256)
    options["kv_cache_memory_bytes"] = 64 << 20
    if not importlib.util.find_spec("flashinfer"):
        options["gdn_prefill_backend"] = "triton"
    with hybrid_engine(hybrids, name, drafts, steps=4, **options) as engine:
        size = engine.call(_block_size)
        prompts = [random_prompt(rng, size + offset) for offset in range(-5, 3)]
        owners = [greedy(prompt, 20 - 2 * i) for i, prompt in enumerate(prompts)]
        first = engine.run(owners)
        heirs = [
            greedy(prompt + first.completions[i, 0].token_ids, 8)
            for i, prompt in enumerate(prompts)
        ]
        second = engine.run(heirs)
    assert second.counts["cache_hits"] == len(heirs) * size
    assert not drafts or first.acceptance > 0.05
    for jobs, run in (owners, first), (heirs, second):
        assert run.counts["graph"] > run.counts["turns"]
        assert run.stock_reasons == {"no_ragged_graphs"}
        regrets = regrets_in_transformers(hybrids(name), jobs, run)
        assert regrets.max() < 1
        assert regrets.mean() < 0.05
