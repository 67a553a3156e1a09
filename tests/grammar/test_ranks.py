"""Workers in processes of their own, each of which compiles and matches for itself."""

import threading
from unittest.mock import patch

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import assert_same, core_of, run_jobs
from tests.support.grammars import SCHEMAS, guided
from tests.support.mixes import greedy
from tests.support.models import END_THINK, THINK

pytestmark = pytest.mark.ranks(2)
PAIRS = {"regex": "([0-4][a-e]){9}"}


@pytest.fixture(scope="module")
def overlay(models, thinking):
    options = dict(tensor_parallel_size=2, max_num_seqs=4, steps=3, **thinking)
    with drafting_engine(models, "ngram", **options) as engine:
        yield engine


def answer(constraint, first_token=5, **options):
    return guided(constraint, [first_token, END_THINK], **options)


def test_tensor_parallelism(overlay, oracle):
    jobs = [answer(PAIRS), answer({"json": SCHEMAS[0]}, arrives=2)]
    jobs.append(guided(PAIRS, [6, THINK], logit_bias={END_THINK: 7.0}))
    run = overlay.run(jobs)
    assert_same(jobs, run, oracle.run(jobs))
    assert run.stock_reasons == set()


def _hold_up(worker, rank, method):
    """Until `_release`. The timeout only keeps a failure from being a hang."""
    from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

    works, worker.gate = getattr(XgrammarBackend, method), threading.Event()
    worker.waits = []

    def held_up(*args, **kwargs):
        worker.waits.append(worker.rank != rank or worker.gate.wait(60))
        return works(*args, **kwargs)

    worker.model_runner.grammars._manager.backends.clear()
    worker.patch = patch.object(XgrammarBackend, method, held_up)
    worker.patch.start()


def _release(worker):
    worker.gate.set()


def _waits(worker):
    worker.patch.stop()
    return worker.waits


def _run_while_a_rank_compiles(llm, jobs, rank, method):
    """The compile cannot end before the first job has."""

    def release(llm, step):
        if not any(id_.startswith("0") for id_ in core_of(llm).scheduler.requests):
            llm.collective_rpc(_release)

    llm.collective_rpc(_hold_up, args=(rank, method))
    run = run_jobs(llm, jobs, release)
    return run, llm.collective_rpc(_waits)


@pytest.mark.parametrize(
    ("rank", "method"), [(0, "__post_init__"), (1, "compile_grammar")]
)
def test_no_step_waits_for_a_compile(overlay, oracle, rank, method):
    """The engine has its grammar by then, as it does when one is sent again."""
    jobs = [greedy([9, 8], 40), answer(PAIRS, arrives=1)]
    run, waits = overlay.call(_run_while_a_rank_compiles, jobs, rank, method)
    assert waits == [[True], [True]]
    assert_same(jobs, run, oracle.run(jobs))


def _plant_error(worker, rank, method):
    grammars = worker.model_runner.grammars
    is_compile = method == "_create_grammar"
    owner = grammars._manager if is_compile else grammars._batch_matcher
    works = getattr(owner, method)

    def breaking(first, *args):
        if is_compile:
            fails = first.request_id.startswith("0")
        else:
            fails = any(m.req_id[0] == "0" and len(m.output_ids) > 5 for m in first)
        if fails and worker.rank == rank:
            raise RuntimeError("planted")
        return works(first, *args)

    worker.patch = patch.object(owner, method, breaking)
    worker.patch.start()


def _leftovers(worker):
    worker.patch.stop()
    return list(worker.model_runner.grammars._matchers)


def _run_with_an_error(llm, jobs, rank, method):
    llm.collective_rpc(_plant_error, args=(rank, method))
    return run_jobs(llm, jobs), llm.collective_rpc(_leftovers)


@pytest.mark.parametrize(
    ("rank", "method"),
    [
        (0, "_fill_constrained"),
        (1, "_fill_constrained"),
        (1, "_advance_constrained"),
        (1, "_create_grammar"),
    ],
)
def test_an_error_on_one_rank_ends_the_request(overlay, oracle, rank, method):
    jobs = [answer(PAIRS), answer(PAIRS, 6)]
    run, leftovers = overlay.call(_run_with_an_error, jobs, rank, method)
    expected = oracle.run(jobs)
    failed, whole = run.completions[0, 0], expected.completions[0, 0]
    assert (failed.finish[0], leftovers) == ("error", [[], []])
    assert failed.token_ids == whole.token_ids[: len(failed.token_ids)]
    assert (len(failed.token_ids) > 5) == (method != "_create_grammar")
    expected.completions[0, 0] = failed
    assert_same(jobs, run, expected)
