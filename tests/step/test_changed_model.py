"""What is replaced after start-up takes effect, as it does in stock."""

import contextlib
from unittest.mock import patch

import pytest
import torch

from tests.support.engine import (
    Engine,
    assert_same,
    assert_same_output,
    read_gauge,
    run_jobs,
    runner_of,
)
from tests.support.mixes import greedy

JOBS = [greedy([5, 6, 7], 14, logprobs=1), greedy([9] * 20, 9, arrives=1)]


def banning_odd_tokens(compute):
    def compute_logits(*args):
        logits = compute(*args)
        logits[:, 1::2] = -torch.inf
        return logits

    return compute_logits


def method_of_the_model(runner):
    model = runner.model
    return patch.object(
        model, "compute_logits", banning_odd_tokens(model.compute_logits)
    )


def method_of_its_class(runner):
    cls = type(runner.model)
    return patch.object(cls, "compute_logits", banning_odd_tokens(cls.compute_logits))


def hook_on_the_logits(runner):
    ban = banning_odd_tokens(lambda module, args, logits: logits)
    return runner.model.logits_processor.register_forward_hook(ban)


def scale_of_the_logits(runner):
    return patch.object(runner.model.logits_processor, "scale", -1.0)


def weight_of_the_head(runner):
    head = runner.model.lm_head
    weight = torch.nn.Parameter(-head.weight, requires_grad=False)
    return patch.dict(head._parameters, weight=weight)


def class_of_the_sampler(runner):
    sample = type(runner.sampler).__call__
    return patch.object(
        type(runner.sampler),
        "__call__",
        lambda s, logits, batch: sample(s, -logits, batch),
    )


def _run_changed(llm, change, jobs):
    with change(runner_of(llm)):
        return run_jobs(llm, jobs)


@pytest.fixture(scope="module")
def overlay(models):
    with Engine(models("dense"), steps=4) as engine:
        yield engine


@pytest.mark.parametrize(
    "change",
    [
        method_of_the_model,
        method_of_its_class,
        hook_on_the_logits,
        scale_of_the_logits,
        weight_of_the_head,
        class_of_the_sampler,
    ],
)
def test_vllms_path_runs_until_a_change_is_undone(overlay, stock, change):
    unchanged, expected = stock.run(JOBS), stock.call(_run_changed, change, JOBS)
    assert expected.completions[0, 0].token_ids != unchanged.completions[0, 0].token_ids
    run = overlay.call(_run_changed, change, JOBS)
    assert_same_output(JOBS, run, expected)
    assert (run.counts["graph"], run.stock_reasons) == (0, {"model_changed"})
    assert overlay.call(read_gauge) == {"model_changed": 0}
    assert_same(JOBS, overlay.run(JOBS), unchanged)
    assert overlay.call(read_gauge) == {"": 1}


def _change_through_a_call(llm, jobs):
    def change(worker):
        worker.changes = contextlib.ExitStack()
        worker.changes.enter_context(method_of_the_model(worker.model_runner))

    def midway(llm, step):
        if step == 2:
            llm.collective_rpc(change)

    return run_jobs(llm, jobs, midway)


def test_a_worker_in_another_process_is_changed_under_traffic(models):
    options = dict(steps=2, distributed_executor_backend="mp", max_num_seqs=2)
    with Engine(models("dense"), **options) as engine:
        run = engine.call(_change_through_a_call, [greedy([5, 6, 7], 40)])
    assert run.counts["graph"] > 0
    assert {token % 2 for token in run.completions[0, 0].token_ids[10:]} == {0}


def hook_on_the_model(runner):
    return runner.model.register_forward_hook(lambda module, args, states: -states)


def test_a_hook_on_the_forward_pass_sees_prompts(models, stock):
    jobs = [greedy([11, 12, 13], 6)]
    with Engine(models("dense"), max_num_seqs=2) as engine:
        run = engine.call(_run_changed, hook_on_the_model, jobs)
    expected = stock.call(_run_changed, hook_on_the_model, jobs)
    assert_same_output(jobs, run, expected)
    assert (
        run.completions[0, 0].token_ids != stock.run(jobs).completions[0, 0].token_ids
    )
