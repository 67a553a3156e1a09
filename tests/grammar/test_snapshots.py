"""`take_draft_token_ids(step_id)`, through both executors."""

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import core_of, run_jobs
from tests.support.grammars import guided
from tests.support.mixes import greedy


@pytest.fixture(scope="module", params=["uni", "mp"])
def engine(request, models):
    options = dict(overlay="0", enforce_eager=True)
    with drafting_engine(
        models, "draft_model", distributed_executor_backend=request.param, **options
    ) as engine:
        yield engine


def _held_drafts(worker):
    states = worker.model_runner.req_states
    return {
        req_id: states.draft_tokens[slot].tolist()
        for req_id, slot in states.req_id_to_index.items()
    }


def _run_noting_steps(llm, jobs):
    """Each step's number, whether it verifies under a grammar, and the drafts.

    Also what each step's number gave, when only the last job was still running.
    """
    executor, steps, taken = core_of(llm).model_executor, [], {}
    execute = executor.execute_model

    def noting(output, **kwargs):
        [held] = executor.collective_rpc(_held_drafts)
        verifies = output.has_structured_output_spec_decode
        steps.append((output.scheduler_step, verifies, held))
        assert bool(output.scheduler_step) == bool(output.total_num_scheduled_tokens)
        return execute(output, **kwargs)

    def take_all(llm, _):
        if not taken and len(steps) > 4 and not any(step[1] for step in steps[-4:]):
            taken.update({step[0]: _take(llm, step[0]) for step in steps})

    executor.execute_model = noting
    run_jobs(llm, jobs, take_all)
    del executor.execute_model
    return steps, taken


def _take(llm, step_id):
    drafts = core_of(llm).model_executor.take_draft_token_ids(step_id)
    return drafts and dict(zip(drafts.req_ids, drafts.draft_token_ids))


def test_a_step_gives_the_drafts_that_it_consumed_until_it_is_evicted(engine):
    # A batch with no grammar stores nothing, and evicts nothing.
    jobs = [guided({"regex": "[a-z]{24}"}), greedy([5, 6], 70)]
    steps, taken = engine.call(_run_noting_steps, jobs)
    _, *_, first, second, third = [step for step in steps if step[1]]
    for step_id, _, held in first, second, third:
        assert taken.pop(step_id) == held
    assert first[2] != second[2]
    assert set(taken.values()) == {None}
    for step_id in third[0], 10**9:  # With no request left, nothing is kept.
        assert engine.call(_take, step_id) is None


def _take_latest_at_every_step(llm, jobs):
    pairs = []

    def take(llm, step):
        [held] = llm.collective_rpc(_held_drafts)
        pairs.append((_take(llm, None), held))

    run_jobs(llm, jobs, take)
    return pairs


def test_with_no_step_it_gives_the_latest_proposal(engine):
    jobs = [guided({"regex": "[a-z]{24}"})]
    pairs = engine.call(_take_latest_at_every_step, jobs)[:4]
    assert [latest for latest, _ in pairs] == [held for _, held in pairs]
    assert all(latest for latest, _ in pairs)


def test_a_worker_that_takes_no_step_still_speculates(models, stock):
    jobs = [guided({"regex": "[a-z]{24}"})]
    options = dict(
        overlay="1", worker_cls="tests.support.custom.Worker", enforce_eager=True
    )
    copy = {"model": models("dense")}
    with drafting_engine(models, "draft_model", copy, **options) as engine:
        run = engine.run(jobs)
    assert run.completions[0, 0].text == stock.run(jobs).completions[0, 0].text
    assert run.acceptance > 0
