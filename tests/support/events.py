"""Runs of jobs with something done, or watched, on the way."""

import random
from unittest.mock import patch

from tests.support.engine import core_of, run_jobs, runner_of
from vllm_overlay.scheduler.planning import Pace


def abort_at(llm, jobs, when):
    def abort(llm, step):
        if step == when:
            llm.llm_engine.abort_request(["0"])

    return run_jobs(llm, jobs, abort)


def preempt_at(llm, jobs, when, resets_cache):
    def preempt(llm, step):
        scheduler = core_of(llm).scheduler
        if step == when and resets_cache:
            assert scheduler.reset_prefix_cache(reset_running_requests=True)
        elif step == when:
            while scheduler.running:
                scheduler._preempt_request(scheduler.running.pop(), 0.0)

    return run_jobs(llm, jobs, preempt)


def run_with_limits(llm, jobs, num_tokens, steps, seed=0):
    """Each turn takes one of `steps` at random, as pacing makes it do on a GPU."""
    scheduler, rng = core_of(llm).scheduler, random.Random(seed)
    with (
        patch.object(scheduler, "max_num_scheduled_tokens", num_tokens),
        patch.object(scheduler, "_pace", lambda _: Pace(*[rng.choice(steps)] * 2)),
    ):
        return run_jobs(llm, jobs)


def count_kv_writes(llm, jobs):
    def snapshot():
        return runner_of(llm).kv_caches[0].clone()

    before = snapshot()
    run = run_jobs(llm, jobs)
    changed = (snapshot() != before).any(dim=3).any(dim=1)  # [block, slot]
    return run, int(changed.sum())
