"""A stop, an abort or a preemption at each position of a burst, beside stock.

Each lands after the same number of a request's steps on both engines. So even the
drafts are the same, and with them every seeded sample and acceptance count.
"""

import dataclasses
from unittest.mock import patch

from tests.support.engine import Job, assert_same, core_of, run_jobs
from vllm_overlay.scheduler.planning import Pace

STEPS = 3


def sampled(prompt, max_tokens, arrives=0, seed=0):
    """So hot that a random drafter is often right."""
    params = dict(temperature=2, seed=seed, logprobs=1, ignore_eos=True)
    return Job(prompt, params | {"max_tokens": max_tokens}, arrives)


def _abort(llm, request):
    llm.llm_engine.abort_request(["0"])


def _preempt(llm, request):
    scheduler = core_of(llm).scheduler
    scheduler.running.remove(request)
    scheduler._preempt_request(request, 0.0)


def _run_interrupted(llm, jobs, interrupt, num_steps):
    """The first job is interrupted while its last turn is still in flight."""
    scheduler, steps_left = core_of(llm).scheduler, num_steps
    schedule = scheduler.schedule

    def first_jobs(req_ids):
        return [req_id for req_id in req_ids if req_id.split("-")[0] == "0"]

    def count_steps(*args, **kwargs):
        nonlocal steps_left
        turn = schedule(*args, **kwargs)
        later = turn.plan.later_steps() if hasattr(turn, "plan") else {}
        for req_id in first_jobs(turn.num_scheduled_tokens):
            steps_left -= 1 + later.get(req_id, 0)
        return turn

    def pace(_):
        return Pace(*[min(steps_left, STEPS) if steps_left > 0 else STEPS] * 2)

    def after_step(llm, step):
        nonlocal steps_left
        if steps_left == 0:
            [req_id], steps_left = first_jobs(scheduler.requests), -1
            interrupt(llm, scheduler.requests[req_id])

    with (
        patch.object(scheduler, "schedule", count_steps),
        patch.object(scheduler, "_pace", pace, create=True),
    ):
        return run_jobs(llm, jobs, after_step)


def assert_same_drafts(jobs, run, expected):
    assert_same(jobs, run, expected)
    for key, completion in run.completions.items():
        assert completion.draft_metrics == expected.completions[key].draft_metrics


def check_stops(engine, stock, job):
    """At each of its tokens, by a stop token and by a limit in turn."""
    tokens, jobs = stock.run([job]).completions[0, 0].token_ids, []
    for index, token in enumerate(tokens):
        stop = {"max_tokens": index + 1} if index % 3 == 2 else {}
        params = job.params | (stop or {"stop_token_ids": [token]})
        jobs.append(dataclasses.replace(job, params=params))
    run, expected = engine.run(jobs), stock.run(jobs)
    assert_same_drafts(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    lengths = {len(completion.token_ids) for completion in run.completions.values()}
    assert len(lengths) > 2 * STEPS
    return run


def check_abort(engine, stock, jobs, num_steps):
    """The first job goes, and the others do not notice."""
    run, expected = (
        each.call(_run_interrupted, jobs, _abort, num_steps) for each in (engine, stock)
    )
    for each in run, expected:
        if aborted := each.completions.pop((0, 0), None):
            assert len(aborted.token_ids) < jobs[0].params["max_tokens"]
            each.counts["tokens"] -= len(aborted.token_ids)
    assert_same_drafts(jobs, run, expected)
    return run


def check_preemption(engine, stock, jobs, num_steps):
    """The first job is computed anew, with no help from the prefix cache."""
    params = jobs[0].params | {"skip_reading_prefix_cache": True}
    jobs = [dataclasses.replace(jobs[0], params=params), *jobs[1:]]
    run, expected = (
        each.call(_run_interrupted, jobs, _preempt, num_steps)
        for each in (engine, stock)
    )
    assert_same_drafts(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    assert run.counts["preemptions"] == 1
    return run
