"""Images, DFlash and DSpark on an H100's CUDA path, with tokens as on vLLM's own."""

import pytest

from tests.media.models import save_family
from tests.media.prompts import OPTIONS, image
from tests.null_gpu.build import environment
from tests.null_gpu.oracle import run_on_vllms_path
from tests.support.drafters import drafting_engine, write_block_head
from tests.support.engine import Engine, assert_same, run_jobs
from tests.support.mixes import greedy

STEPS = 4
SIZES = dict(
    prefill_cudagraph_capture_token_sizes=[16, 48],
    decode_cudagraph_capture_request_sizes=[1, 4],
)


def use_torchs_top_k():
    """FlashInfer's, which DFlash2 calls, takes minutes to compile."""
    from vllm.model_executor.layers import logits_processor

    logits_processor._flashinfer_topk = lambda: None


def _launches_a_step(llm, job):
    """In the turns between its first and its last."""
    from tests.null_gpu.driver import counts

    marks = []
    run_jobs(llm, [job], lambda *_: marks.append(counts().launches))
    return (marks[5] - marks[3]) / (2 * STEPS)


@pytest.mark.parametrize(
    "drafter",
    [
        pytest.param(None, marks=pytest.mark.extended),
        pytest.param("dflash", marks=pytest.mark.release),
        pytest.param("dspark", marks=pytest.mark.extended),
    ],
)
def test_requests_with_images_burst(tmp_path, drafter):
    folder = save_family("qwen2.5-vl", tmp_path / "target")
    options = OPTIONS | dict(env=environment("h100"), is_spawned=True, steps=STEPS)
    options |= dict(max_num_seqs=4, max_logprobs=1, compilation_config=SIZES)
    if drafter:
        options["speculative_config"] = dict(
            method=drafter,
            model=write_block_head(folder, drafter),
            num_speculative_tokens=2,
            # A hash drafts nothing rightly. This way its drafts reach the output.
            rejection_sample_method="synthetic",
            synthetic_acceptance_length=2,
        )
    prompts = {3: image(0), 17: image(1), 14: [9] * 19}
    jobs = [
        greedy(prompt, length, arrives, seed=length)
        for arrives, (length, prompt) in enumerate(prompts.items())
    ]
    with Engine(folder, **options) as engine:
        run = engine.run(jobs)
        expected = engine.call(run_on_vllms_path, jobs)
        launches = engine.call(_launches_a_step, greedy(image(2), 70))
    assert_same(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    assert (run.stock_reasons, run.counts["stock:multimodal"]) == ({"multimodal"}, 2)
    assert len(set(run.completions[1, 0].token_ids)) > 10
    assert 3 <= launches <= 5 + bool(drafter)


@pytest.mark.extended
def test_dflash2_is_captured_and_bursts(models):
    """With no values, since torch.compile cannot trace its selector under them."""
    options = dict(env=environment("h100", values=False), is_spawned=True, steps=STEPS)
    options |= dict(max_num_seqs=4, compilation_config=SIZES, before=use_torchs_top_k)
    with drafting_engine(models, "dflash2", **options) as engine:
        launches = engine.call(_launches_a_step, greedy([7, 8], 120))
    assert 3 <= launches <= 6
