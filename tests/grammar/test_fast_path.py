"""Structured requests ride bursts, and get stock's tokens."""

import json
import re
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from tests.support.drafters import drafting_engine
from tests.support.engine import (
    Engine,
    assert_same,
    assert_same_output,
    core_of,
    run_jobs,
    runner_of,
)
from tests.support.events import abort_at, preempt_at
from tests.support.grammars import (
    SCHEMAS,
    guided,
    guided_mix,
    is_matched,
)
from tests.support.mixes import greedy
from tests.support.models import END_THINK, EOS, THINK
from vllm_overlay.bench.schemas import read_schemas

PAIRS = {"regex": "([0-4][a-e]){9}"}


def shard_as_if_large():
    from vllm_overlay.worker.grammar import batch_matcher, masks

    batch_matcher._MIN_SHARD, masks._SPARE_MASKS = 2, 8


@pytest.fixture(scope="module", params=["plain", "drafts"])
def overlay(request, models, thinking):
    options = dict(steps=4, before=shard_as_if_large, **thinking)
    if request.param == "drafts":
        engine = drafting_engine(models, "draft_model", **options)
    else:
        engine = Engine(models("dense"), **options)
    with engine:
        engine.has_drafts = request.param == "drafts"
        yield engine


def answering(*jobs):
    """The same jobs, with their reasoning already over."""
    for job in jobs:
        job.prompt = [*job.prompt, END_THINK]
    return list(jobs)


def _held(llm):
    llm.llm_engine.step()  # The worker hears of finished requests a step late.
    runner, scheduler = runner_of(llm), core_of(llm).scheduler
    grammars = runner.grammars
    held = (
        grammars._matchers,
        grammars._admitted,
        grammars.readback,
        scheduler._handovers,
    )
    return list(map(bool, held))


def check(overlay, oracle, jobs, *event):
    run = overlay.call(*event[:1], jobs, *event[1:]) if event else overlay.run(jobs)
    assert_same(jobs, run, oracle.run(jobs))
    assert not any(overlay.call(_held))
    return run


def test_every_kind_of_constraint(overlay, oracle):
    run = check(overlay, oracle, answering(*guided_mix(0, overlay.has_drafts)))
    assert run.stock_reasons == set()
    assert run.counts["graph"] > 3 * run.counts["turns"]
    assert sum(c.finish[0] == "stop" for c in run.completions.values()) > 3
    assert not overlay.has_drafts or 0.02 < run.acceptance < 0.9


def test_reasoning_is_free_and_the_answer_is_not(overlay, oracle):
    jobs = [
        guided(PAIRS, [5 + i, THINK], logit_bias={END_THINK: 5.0}, max_tokens=50)
        for i in range(8)
    ]
    run = check(overlay, oracle, jobs)
    assert run.stock_reasons == set()
    texts = [c.text.partition("</think>") for c in run.completions.values()]
    assert len({len(reasoning) for reasoning, _, answer in texts if answer}) > 2
    assert any(re.fullmatch(PAIRS["regex"], answer) for _, _, answer in texts)


def test_what_follows_an_ended_grammar_is_free(overlay, oracle):
    jobs = answering(
        *(guided({"choice": ["a" * n]}, ignore_eos=True, max_tokens=12) for n in (1, 4))
    )
    for completion in check(overlay, oracle, jobs).completions.values():
        assert EOS in completion.token_ids[:-5]


def test_plain_requests_beside_them_keep_their_bursts(overlay, oracle):
    jobs = [greedy([9, 8], 40), *answering(guided(PAIRS))]
    alone = overlay.run(jobs[:1]).completions[0, 0].chunks
    assert check(overlay, oracle, jobs).completions[0, 0].chunks == alone


def test_steps_on_vllms_path_come_and_go(overlay, oracle):
    """xgrammar has no multipleOf, so vLLM gives that schema to another backend."""
    multiple = {
        "json": {"type": "integer", "multipleOf": 3, "maximum": 99, "minimum": 9}
    }
    jobs = answering(
        guided({"regex": "([0-4][a-e]){30}"}, max_tokens=70, logprobs=0),
        guided(multiple, arrives=2),
        guided(PAIRS, arrives=3, prompt_logprobs=1),
    )
    run = check(overlay, oracle, jobs)
    assert "structured_output" in run.stock_reasons
    assert int(run.completions[1, 0].text) % 3 == 0


@pytest.mark.parametrize("resets_cache", [False, True])
def test_preemption_with_turns_in_flight(overlay, oracle, resets_cache):
    jobs = answering(guided(PAIRS), guided({"json": SCHEMAS[2]}))
    jobs.append(guided(PAIRS, [6, THINK], logit_bias={END_THINK: 7.0}))
    run = check(overlay, oracle, jobs, preempt_at, 4, resets_cache)
    assert run.counts["preemptions"] > 0


@pytest.mark.parametrize("when", [0, 3])
def test_an_abort_leaves_nothing_behind(overlay, when):
    run = overlay.call(abort_at, answering(guided(PAIRS), guided(PAIRS)), when)
    assert re.fullmatch(PAIRS["regex"], run.completions[1, 0].text)
    assert not any(overlay.call(_held))


def _call_the_worker_at_every_step(llm, jobs):
    launches, waiting = runner_of(llm).launches._launches, []

    def call(llm, step):
        waiting.append(len(launches))
        assert llm.collective_rpc(lambda worker: len(launches)) == [0]

    run = run_jobs(llm, jobs, call)
    assert any(waiting)
    return run


def test_another_call_to_the_worker_comes_after_the_steps_put_off(overlay, oracle):
    check(overlay, oracle, answering(guided(PAIRS)), _call_the_worker_at_every_step)


def test_a_token_that_the_grammar_rejects_ends_only_its_request(overlay, oracle):
    """Nothing is both allowed and grammatical, so every logit is masked."""
    jobs = answering(guided(PAIRS), guided(PAIRS, allowed_token_ids=[300]))
    run = overlay.run(jobs)
    failed = run.completions[1, 0]
    assert (failed.token_ids, failed.finish[0]) == ([], "error")
    assert run.completions[0, 0].text == oracle.run(jobs).completions[0, 0].text


@pytest.mark.parametrize("prompt_end", [END_THINK, THINK])
def test_an_error_past_a_requests_end_does_not_reach_it(overlay, oracle, prompt_end):
    """The grammar wants a Z, which is banned. Each stops in its own way before that."""
    from vllm.sampling_params import RepetitionDetectionParams

    twice = RepetitionDetectionParams(max_pattern_size=1, min_count=2)
    stops = [
        dict(stop=[","]),
        dict(stop=["3"], logprobs=1),
        dict(repetition_detection=twice),
        dict(max_tokens=3),
        {},
    ]
    shared = dict(bad_words=["Z"], logit_bias={END_THINK: 99.0})
    jobs = [
        guided({"regex": pattern}, [5, prompt_end], **shared | stop)
        for pattern in ("12,33Z", "0012,33Z")
        for stop in stops
    ]
    run, expected = overlay.run(jobs), oracle.run(jobs)
    for index in 4, 9:  # Stock sends the token that was refused, and the overlay not.
        failed, whole = run.completions[index, 0], expected.completions[index, 0]
        assert (failed.finish[0], whole.finish[0]) == ("error", "error")
        assert failed.token_ids == whole.token_ids[:-1]
        expected.completions[index, 0] = failed
    assert_same(jobs, run, expected)
    first = run.completions[0, 0]
    assert (first.text.rpartition(">")[2], first.finish) == ("12", ("stop", ","))


def _break_the_first_matcher(llm, jobs, method):
    matching = runner_of(llm).grammars._batch_matcher
    works = getattr(matching, method)

    def breaking(matchers):
        works(matchers)  # The others have moved on by the time that it fails.
        if any(m.req_id.startswith("0") and len(m.output_ids) > 5 for m in matchers):
            raise RuntimeError("planted")

    with patch.object(matching, method, breaking):
        return run_jobs(llm, jobs)


@pytest.mark.parametrize("method", ["_advance_constrained", "_fill_constrained"])
def test_an_error_in_a_matcher_ends_only_its_request(overlay, oracle, method):
    jobs = answering(*(guided(PAIRS, [5 + i]) for i in range(5)))
    run, expected = (
        overlay.call(_break_the_first_matcher, jobs, method),
        oracle.run(jobs),
    )
    failed, whole = run.completions.pop((0, 0)), expected.completions.pop((0, 0))
    assert (failed.finish[0], run.leaked_blocks) == ("error", 0)
    assert whole.text.startswith(failed.text)
    for key, completion in run.completions.items():
        assert completion.text == expected.completions[key].text


def _count_work(llm, jobs):
    from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar

    runner = runner_of(llm)
    matching, known = runner.grammars._batch_matcher, runner.turns.graphs.masks._known
    known.clear()
    with (
        patch.object(matching, "_accept", wraps=matching._accept) as ours,
        patch.object(XgrammarGrammar, "accept_tokens") as vllms,
    ):
        run = run_jobs(llm, jobs)
    calls = ours.call_args_list, vllms.call_args_list
    return run, *(sum(len(call.args[-1]) for call in c) for c in calls), len(known)


def test_a_token_is_matched_once_and_a_mask_uploaded_once(overlay):
    jobs = answering(*(guided(PAIRS, [5 + i]) for i in range(2)))
    run, num_matched, by_vllm, num_masks = overlay.call(_count_work, jobs)
    num_rejected = run.counts["spec:draft_tokens"] - run.counts["spec:accepted_tokens"]
    assert 0 <= num_matched - run.counts["tokens"] <= num_rejected
    assert (by_vllm, num_masks) == (0, 3)  # a digit, a letter, and the end


def _run_unlimited(llm, jobs):
    with patch("vllm.v1.worker.gpu.model_runner.limit_drafts", lambda batch, *_: batch):
        return run_jobs(llm, jobs)


def test_probabilistic_drafts_that_the_grammar_forbids_bias_nothing(models):
    """Rejection sampling alone is exact here, so the limits must change no token."""
    drafts = {"draft_sample_method": "probabilistic", "model": models("dense")}
    params = dict(temperature=2, max_tokens=12, presence_penalty=0.5)
    jobs = [
        guided({"regex": "[a-z]{99}"}, [5 + i, 6], seed=i, **params) for i in range(6)
    ]
    options = dict(speculation=drafts, max_num_seqs=6)
    with drafting_engine(models, "draft_model", steps=3, **options) as engine:
        run = engine.run(jobs)
    with drafting_engine(
        models, "draft_model", overlay="0", enforce_eager=True, **options
    ) as engine:
        patched, as_shipped = engine.run(jobs), engine.call(_run_unlimited, jobs)
    assert_same(jobs, run, as_shipped)
    assert_same_output(jobs, patched, as_shipped)
    assert run.draft_counts == patched.draft_counts == as_shipped.draft_counts
    assert 0.05 < run.acceptance < 0.9


def _backend_of(llm, schema):
    from vllm.exceptions import VLLMValidationError
    from vllm.sampling_params import SamplingParams

    params, config = (
        SamplingParams(**guided({"json": schema}).params),
        core_of(llm).vllm_config,
    )
    try:
        params.verify(
            config.model_config,
            None,
            config.structured_outputs_config,
            llm.get_tokenizer(),
        )
    except VLLMValidationError:
        return "refused"
    return params.structured_outputs._backend


def test_schemas(request, overlay, oracle, models):
    """`--schemas FILE` tests those in the file."""
    schemas = SCHEMAS
    if path := request.config.getoption("--schemas"):
        schemas = read_schemas(Path(path))
    backends = [oracle.call(_backend_of, schema) for schema in schemas]
    print(Counter(backends))
    for backend in sorted(set(backends) - {"refused"}):
        group = [schema for schema, found in zip(schemas, backends) if found == backend]
        check_schemas(overlay, oracle, models, group, backend == "xgrammar")


def check_schemas(overlay, oracle, models, schemas, is_xgrammar):
    # A random model ends a string or a list only if it is pushed to.
    tokenizer = AutoTokenizer.from_pretrained(models("thinking"))
    closers = dict.fromkeys(tokenizer.convert_tokens_to_ids(list('"]},')), 9.0)
    params = dict(logit_bias=closers | {EOS: 20.0}, max_tokens=120)
    jobs = [
        guided({"json": schema}, [5 + i % 99], seed=i, temperature=heat, **params)
        for heat in ([0] if overlay.has_drafts else [0, 1])
        for i, schema in enumerate(schemas)
    ]
    run = overlay.run(answering(*jobs))
    assert_same_output(jobs, run, oracle.run(jobs))
    assert run.stock_reasons == (set() if is_xgrammar else {"structured_output"})
    finished = {i: c for (i, _), c in run.completions.items() if c.finish[0] == "stop"}
    print(Counter(completion.finish[0] for completion in run.completions.values()))
    assert finished
    for index, completion in finished.items():
        json.loads(completion.text)
        if is_xgrammar:
            assert is_matched(tokenizer, schemas[index % len(schemas)], completion)
