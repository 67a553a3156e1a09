"""Under an external launcher each rank has a scheduler, and all must plan alike."""

import contextlib
import functools
import os
import random
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest

from tests.deployments.checks import NO_DNS, assert_same_in_bursts
from tests.deployments.rollouts import JOBS, hand_over_tensors, rollouts
from tests.support.engine import (
    Engine,
    assert_same,
    assert_same_output,
    core_of,
    run_jobs,
    runner_of,
)
from tests.support.grammars import guided
from tests.support.mixes import random_mix

pytestmark = [pytest.mark.release, pytest.mark.ranks(2)]


def _give_each_rank_its_own_clock():
    from vllm_overlay.scheduler.burst import BurstScheduler
    from vllm_overlay.scheduler.planning import Pace

    rng = random.Random(os.environ["RANK"])
    BurstScheduler._pace = lambda *_: Pace(rng.randint(1, 6), rng.randint(1, 3))


@pytest.fixture(scope="module")
def on_both_ranks(models):
    """Calls a function of the LLM on each rank at once, as torchrun would."""
    from vllm.utils.network_utils import get_open_port

    rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(get_open_port())}
    launch = functools.partial(
        Engine,
        models("dense"),
        before=_give_each_rank_its_own_clock,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=2,
        seed=0,
        max_num_seqs=4,
        num_gpu_blocks_override=13,
        enable_sleep_mode=True,
        weight_transfer_config={"backend": "inproc"},
    )
    with ThreadPoolExecutor(2) as threads, contextlib.ExitStack() as stack:

        def start(rank):
            env = rendezvous | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"}
            return stack.enter_context(launch(env=env | NO_DNS))

        ranks = list(threads.map(start, "01"))
        yield lambda *args: list(threads.map(lambda rank: rank.call(*args), ranks))


def _plans_of(llm, jobs):
    """Each rank gives a request's id a random ending of its own."""
    scheduler, plans = core_of(llm).scheduler, []
    schedule = scheduler.schedule

    def recording(*args):
        plan = (turn := schedule(*args)).plan
        plans.append([segment.num_steps for segment in plan.segments])
        plans.append([req_id.rpartition("-")[0] for req_id in plan.early_req_ids])
        return turn

    with patch.object(scheduler, "schedule", recording):
        return run_jobs(llm, jobs), plans


def test_ranks_agree_on_each_turn(on_both_ranks, stock):
    jobs = [*random_mix(3, 8), guided({"regex": "[a-z]{20}"}, arrives=1)]
    (run, plans), (other_run, other_plans) = on_both_ranks(_plans_of, jobs)
    assert plans == other_plans
    assert run.completions == other_run.completions
    assert_same(jobs, run, stock.run(jobs))
    assert len({max(each.chunks) for each in run.completions.values()}) > 2


def _run_with_a_hook_on_rank_1(llm, jobs):
    head = runner_of(llm).model.logits_processor
    with contextlib.ExitStack() as stack:
        if os.environ["RANK"] == "1":
            stack.enter_context(head.register_forward_hook(lambda *_: None))
        return run_jobs(llm, jobs)


def test_a_model_changed_on_one_rank_takes_all_to_vllms_path(on_both_ranks, stock):
    jobs = [guided({"regex": "[a-z]{5}"})]
    for run in on_both_ranks(_run_with_a_hook_on_rank_1, jobs):
        assert_same_output(jobs, run, stock.run(jobs))
        assert (run.counts["graph"], run.stock_reasons) == (0, {"model_changed"})


def _run_with_a_grammar_error_on_rank_1(llm, jobs, num_tokens):
    batch_matcher = runner_of(llm).grammars._batch_matcher
    advance = batch_matcher.advance

    def failing(matchers):
        advance(matchers)
        if os.environ["RANK"] == "1" and len(matchers[0].output_ids) == num_tokens:
            matchers[0].fail("planted", -1)

    with patch.object(batch_matcher, "advance", failing):
        return run_jobs(llm, jobs)


@pytest.mark.parametrize("num_tokens", [1, 2, 5])
def test_a_grammars_error_on_one_rank_ends_it_on_all(on_both_ranks, num_tokens):
    jobs = [guided({"regex": "[0-9]{12}"})]
    for run in on_both_ranks(_run_with_a_grammar_error_on_rank_1, jobs, num_tokens):
        [completion] = run.completions.values()
        assert completion.finish[0] == "error"
        assert len(completion.token_ids) == num_tokens - 1


def test_rollouts_are_stocks(models, on_both_ranks, stocks_rollouts):
    try:
        by_rank = on_both_ranks(rollouts, hand_over_tensors, models("perturbed"))
    finally:
        on_both_ranks(hand_over_tensors, models("dense"))
    for runs in by_rank:
        for run, expected in zip(runs, stocks_rollouts, strict=True):
            assert_same_in_bursts(JOBS, run, expected)
