"""LoRA, sleep and offloading on vLLM's real CUDA path, in one engine."""

import pytest

from tests.deployments.checks import assert_same_in_bursts
from tests.deployments.loras import EVERY, write_lora
from tests.null_gpu.build import environment, why_unavailable
from tests.support.engine import Engine, run_jobs
from tests.support.mixes import greedy

pytestmark = pytest.mark.skipif(bool(why_unavailable()), reason="needs g++")


def _runs_around_sleeps(llm, jobs):
    """Touching memory that is asleep ends the process, and woken memory is zero."""
    runs = [run_jobs(llm, jobs)]
    for level in 1, 2:
        llm.sleep(level)
        llm.wake_up(["weights"])
        if level == 2:
            llm.collective_rpc("reload_weights")
        llm.wake_up()
        runs.append(run_jobs(llm, jobs))
    return runs


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(
            "dense",
            dict(
                sleep_mode_offload_cudagraph=True,
                enable_lora_embedding_modules=True,
                compilation_config={"mode": 0},  # The others have torch.compile.
            ),
            marks=pytest.mark.release,
            id="graphs asleep",
        ),
        pytest.param(
            "dense",
            dict(kv_offloading_size=0.01),
            marks=pytest.mark.extended,
            id="offloading",
        ),
        pytest.param(
            "moe", dict(moe_backend="triton"), marks=pytest.mark.extended, id="moe"
        ),
    ],
)
def test_loras_burst_before_and_after_sleep(models, tmp_path, model, options):
    jobs = [greedy([5 + row, 6] * 9, 12, row, logprobs=1) for row in range(3)]
    targets = EVERY if model == "dense" else ["q_proj"]
    for lora_id in 1, 2:
        jobs[lora_id].lora = write_lora(models(model), tmp_path, lora_id, targets)
    with Engine(
        models(model),
        env=environment("h100"),
        is_spawned=True,
        steps=4,
        max_num_seqs=4,
        max_num_batched_tokens=32,
        enable_lora=True,
        max_loras=2,
        enable_sleep_mode=True,
        **options,
    ) as engine:
        first, *later = engine.call(_runs_around_sleeps, jobs)
    assert len(set(first.completions[1, 0].token_ids)) > 6
    for run in later:
        assert_same_in_bursts(jobs, run, first)
        assert run.stock_reasons == set()
