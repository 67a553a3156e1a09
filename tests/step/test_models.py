"""Each kind of model on the fast path, beside stock."""

import pytest

from tests.support.engine import Engine, Job, assert_same
from tests.support.mixes import greedy, random_mix


def run_both(model, jobs, steps=5, reasons=("prompt_logprobs",), **options):
    with Engine(model, overlay="0", **options) as engine:
        expected = engine.run(jobs)
    with Engine(model, steps=steps, **options) as engine:
        run = engine.run(jobs)
    assert_same(jobs, run, expected)
    assert run.stock_reasons <= set(reasons)
    return run


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("moe", {}),
        ("dense", {"quantization": "fp8_per_channel"}),
        ("dense", {"logprobs_mode": "processed_logits", "use_fp64_gumbel": True}),
        ("dense", {"enable_prompt_embeds": True}),
    ],
    ids=str,
)
def test_model(models, name, options):
    run_both(models(name), random_mix(300, 8), **options)


def test_sliding_window_blocks_are_freed_behind_the_burst(models):
    # Without freeing, these need 32 blocks and would be preempted.
    jobs = [greedy([7, 8, 9], 120, logprobs=1), greedy([10] * 30, 90, logprobs=1)]
    options = dict(num_gpu_blocks_override=26, enable_prefix_caching=False)
    assert run_both(models("sliding"), jobs, **options).counts["preemptions"] == 0


def test_sliding_window_with_long_bursts_and_preemption(models):
    run_both(
        models("sliding"), random_mix(301, 8), steps=32, num_gpu_blocks_override=24
    )


@pytest.mark.ranks(2)
def test_tensor_parallelism(models):
    unseeded = [Job([5, 6, 7], dict(temperature=1.5, top_p=0.9, max_tokens=12))]
    jobs = random_mix(303, 8)
    with Engine(models("dense"), overlay="0", tensor_parallel_size=2) as engine:
        expected = engine.run(jobs)
    with Engine(models("dense"), steps=4, tensor_parallel_size=2) as engine:
        assert_same(jobs, engine.run(jobs), expected)
        engine.run(unseeded)
        histories = engine.call(_histories)
    assert histories[0] == histories[1]


def _histories(llm):
    return llm.collective_rpc(
        lambda w: w.model_runner.req_states.all_token_ids.gpu.tolist()
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "attention",
    [
        {"backend": "FLASH_ATTN", "flash_attn_version": 2},
        {"backend": "FLASH_ATTN", "flash_attn_version": 3},
        {"backend": "TRITON_ATTN"},
    ],
    ids=str,
)
def test_attention_backend(models, attention):
    options = dict(attention_config=attention, max_num_batched_tokens=256)
    run_both(models("dense"), random_mix(304), **options)  # Prompts span two tiles.


@pytest.mark.cuda
def test_default_gpu_settings_sample_what_stock_scores_highest(models):
    """Batch invariance turns off torch.compile and FlashAttention 3's schedule."""
    jobs = [greedy([5 + i] * (3 + 7 * i), 40, arrives=i) for i in range(6)]
    defaults = {"VLLM_BATCH_INVARIANT": "0"}
    with Engine(models("dense"), steps=4, env=defaults) as engine:
        run = engine.run(jobs)
    assert run.counts["graph"] > 0
    scored = [
        greedy(job.prompt + run.completions[i, 0].token_ids, 1, prompt_logprobs=1)
        for i, job in enumerate(jobs)
    ]
    with Engine(models("dense"), overlay="0", env=defaults) as engine:
        scores = engine.run(scored).prompt_logprobs
    regrets = [
        max(p) - min(p) for positions in scores.values() for p in positions[-40:]
    ]
    assert max(regrets) < 1
