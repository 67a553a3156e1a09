"""vLLM on the host platform is a true oracle. On a GPU these check stock itself."""

import pytest
import torch
import transformers

from tests.conftest import HAS_GPU
from tests.support.engine import Engine, assert_same, runner_of
from tests.support.mixes import greedy, random_mix
from vllm_overlay.host import select_platform

pytestmark = pytest.mark.skipif(
    HAS_GPU, reason="set VLLM_OVERLAY_DEVICE=host to run it"
)


@pytest.mark.parametrize("name", ["dense", "sliding", "moe"])
def test_greedy_output_equals_transformers(models, name):
    jobs = [greedy(list(range(10, 10 + n)), 30) for n in (1, 7, 60)]
    with Engine(models(name), steps=4) as engine:
        run = engine.run(jobs)
    assert run.counts["graph"] > 0
    model = transformers.AutoModelForCausalLM.from_pretrained(
        models(name), dtype=torch.float32
    )
    for index, job in enumerate(jobs):
        tokens = run.completions[index, 0].token_ids
        logits = model(torch.tensor([job.prompt + tokens])).logits[0]
        assert logits[len(job.prompt) - 1 : -1].argmax(-1).tolist() == tokens


def _hold_all_work_back(llm):
    runner = runner_of(llm)
    runner.main_stream = torch.cuda.Stream()
    runner.main_stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_stream(runner.main_stream)


def test_bursts_are_right_on_a_device_that_runs_as_late_as_it_may(models, stock):
    """The host then really is a turn ahead, so reusing a buffer too soon would show."""
    jobs = random_mix(400, 8)
    with Engine(models("dense"), steps=4) as engine:
        engine.call(_hold_all_work_back)
        assert_same(jobs, engine.run(jobs), stock.run(jobs))


def test_it_never_turns_itself_on(monkeypatch):
    monkeypatch.delenv("VLLM_OVERLAY_DEVICE")
    assert select_platform() is None
