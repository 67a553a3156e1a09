"""MLA and composite backends give stock's tokens. On a GPU, so does FlashInfer."""

import pytest
import torch
import transformers as hf

from tests.backends.models import IMAGE_JOB, backends_in_use, saved
from tests.conftest import HAS_GPU
from tests.support.engine import Engine, assert_same
from tests.support.mixes import greedy, random_mix

JOBS = [greedy(list(range(5, 63)), 10), greedy([9, 8], 7, arrives=1, logprobs=1)]


def run_both(folder, jobs, **options):
    with Engine(folder, overlay="0", **options) as engine:
        expected = engine.run(jobs)
    with Engine(folder, steps=4, **options) as engine:
        run, backends = engine.run(jobs), engine.call(backends_in_use)
    assert_same(jobs, run, expected)
    return run, backends


@pytest.mark.extended
def test_latent_attention(tmp_path_factory):
    folder, jobs = saved("latent", tmp_path_factory), JOBS + random_mix(0, 4)
    run, backends = run_both(folder, jobs, attention_config={"backend": "TRITON_MLA"})
    assert backends == {"TRITON_MLA"}
    assert run.stock_reasons <= {"no_ragged_graphs", "prompt_logprobs"}
    if not HAS_GPU:  # This holds the host platform's own MLA to an outside oracle.
        model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        prompt, found = JOBS[0].prompt, run.completions[0, 0].token_ids
        logits = model(torch.tensor([prompt + found])).logits[0, len(prompt) - 1 : -1]
        assert logits.argmax(dim=-1).tolist() == found


def compose_the_hosts_backend():
    """vLLM's composite, with the host platform's attention as both of its children."""
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends import composite

    from vllm_overlay.host import attention

    attention.Composed = composite.create_composite_attention_backend(
        attention.HostAttentionBackend,
        type("Causal", (attention.HostAttentionBackend,), {}),
        name="Composed",
        backend_name="TRITON_FLASH_ATTN",
        module=attention.__name__,
        routing_policy=composite.MMPrefixAttentionRouting,
    )
    path = f"{attention.__name__}.Composed"
    type(current_platform).get_attn_backend_cls = lambda *args, **kwargs: path


@pytest.mark.extended
@pytest.mark.skipif(HAS_GPU, reason="vLLM has no batch-invariant composite")
def test_composite(tmp_path_factory):
    folder, jobs = saved("gemma3", tmp_path_factory), [*JOBS, IMAGE_JOB]
    run, backends = run_both(folder, jobs, before=compose_the_hosts_backend)
    assert backends == {"TRITON_FLASH_ATTN"}
    assert run.stock_reasons <= {"no_ragged_graphs", "multimodal"}
    assert run.counts["graph"] > 20


def _has_capability(*majors):
    return HAS_GPU and torch.cuda.get_device_capability()[0] in majors


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("name", "backend", "majors"),
    [
        ("latent", "FLASH_ATTN_MLA", [9]),
        ("latent", "TRITON_MLA", [8, 9, 10, 12]),
        ("gemma3", "TRITON_FLASH_ATTN", [9]),
        ("gemma3", "TRITON_FLASHINFER", [10]),
        ("dense", "FLASHINFER", [9, 10, 12]),
    ],
    ids=str,
)
def test_the_real_kernels_sample_what_stock_scores_highest(
    models, tmp_path_factory, name, backend, majors
):
    """Batch invariance would turn most of these kernels off, or their schedules."""
    if not _has_capability(*majors):
        pytest.skip(f"this GPU has no {backend}")
    if "FLASHINFER" in backend:
        pytest.importorskip("flashinfer")
    folder = models(name) if name == "dense" else saved(name, tmp_path_factory)
    options = dict(
        env={"VLLM_BATCH_INVARIANT": "0"},
        attention_config={"backend": backend},
        block_size=64,
    )
    jobs = [greedy([5 + i] * (3 + 11 * i), 40, arrives=i) for i in range(6)]
    with Engine(folder, steps=4, **options) as engine:
        run = engine.run(jobs)
    assert run.counts["graph"] > 30
    scored = [
        greedy(job.prompt + run.completions[i, 0].token_ids, 1, prompt_logprobs=1)
        for i, job in enumerate(jobs)
    ]
    with Engine(folder, overlay="0", **options) as engine:
        scores = engine.run(scored).prompt_logprobs.values()
    assert max(max(each) - min(each) for row in scores for each in row[-40:]) < 1
