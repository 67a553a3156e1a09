"""No token is sampled from an unmasked row, whatever becomes of the host's drafts."""

import collections
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, core_of, run_jobs
from tests.support.grammars import guided
from tests.support.mixes import greedy

DIGITS = "[0-9]{20}"
NGRAM = dict(
    method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=2
)
SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3.5}
FAIL_OPEN = {"drafts_differ": NGRAM, "synthetic": NGRAM | SYNTHETIC}


def texts_when(llm, case):
    """Digits, after prompts from which the drafter guesses digits and then letters."""
    if case == "drafts_differ":  # The host is left with placeholders.
        core_of(llm).model_executor.take_draft_token_ids = lambda *args, **kwargs: None
    if case == "no_limits":  # as from a scheduler that knows nothing of them
        scheduler = core_of(llm).scheduler
        masks = scheduler.get_grammar_bitmask
        scheduler.get_grammar_bitmask = lambda output: (
            (found := masks(output))
            and (
                type(found)(found.structured_output_request_ids, found.grammar_bitmask)
            )
        )
    ids = llm.get_tokenizer().convert_tokens_to_ids
    jobs = [
        guided(
            {"regex": DIGITS}, ids(list(prompt)), logit_bias={ids("1"): 9, ids("x"): 30}
        )
        for prompt in ("11xxx", "1xxxx")
    ]
    return [completion.text for completion in run_jobs(llm, jobs).completions.values()]


ON_STOCK = """
import sys
_, root, model, case = sys.argv
sys.path.append(root)
from tests.grammar.test_fail_closed import FAIL_OPEN, texts_when
from tests.support import engine
options = dict(speculative_config=FAIL_OPEN[case], enforce_eager=True)
engine._start(model, {"VLLM_OVERLAY": "1"}, None, engine.DEFAULTS | options)
print("texts:", *texts_when(engine._llm, case))
"""


@pytest.mark.parametrize("case", FAIL_OPEN)
def test_vllm_as_it_ships_fails_open(models, unpatched, case):
    root = str(Path(__file__).parents[2])
    command = [sys.executable, "-c", ON_STOCK, root, models("dense"), case]
    result = subprocess.run(command, cwd=unpatched, capture_output=True, text=True)
    assert re.search("^texts: .*x", result.stdout, re.MULTILINE), result.stderr


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("drafts_differ", dict(overlay="0", enforce_eager=True)),
        ("synthetic", dict(overlay="0", enforce_eager=True)),
        ("synthetic", dict(overlay="0", enforce_eager=True, async_scheduling=False)),
        ("no_limits", dict(overlay="0", enforce_eager=True)),
        ("synthetic", dict(steps=3)),
        (
            "synthetic",
            dict(enforce_eager=True, structured_outputs_config={"backend": "guidance"}),
        ),
        pytest.param(
            "synthetic",
            dict(
                enforce_eager=True,
                tensor_parallel_size=2,
                enable_batch_sharded_sampling=True,
            ),
            marks=pytest.mark.ranks(2),
        ),
    ],
    ids=str,
)
def test_patched_it_fails_closed(models, case, options):
    config = FAIL_OPEN.get(case, NGRAM | SYNTHETIC)
    if options.get("enforce_eager"):
        options = {"overlay": "1"} | options
    with Engine(models("dense"), speculative_config=config, **options) as engine:
        texts = engine.call(texts_when, case)
    assert [bool(re.fullmatch(DIGITS, text)) for text in texts] == [True, True]


def test_adaptive_verification_fails_closed(models):
    """There the device gives each request its own number of drafts."""
    speculation = SYNTHETIC | {"enable_adaptive_verification": True}
    with drafting_engine(
        models, "eagle3", speculation, overlay="1", max_num_seqs=2
    ) as engine:
        texts = engine.call(texts_when, "synthetic")
        assert "adaptive_verification" in engine.run([greedy([5], 9)]).stock_reasons
    assert [bool(re.fullmatch(DIGITS, text)) for text in texts] == [True, True]


def _run_with_faults(llm, jobs):
    executor, rng = core_of(llm).model_executor, random.Random(0)
    take, steps, faults = executor.take_draft_token_ids, [], collections.Counter()

    def evict(worker):
        worker.model_runner.draft_tokens_handler._snapshots.clear()

    def faulty(step_id):
        steps.append(step_id)
        fault = rng.choice(["dropped", "stale", "reordered", "evicted", *["none"] * 6])
        faults[fault] += 1
        if fault == "evicted":
            executor.collective_rpc(evict)
        drafts = take(rng.choice(steps[-3:]) if fault == "stale" else step_id)
        if fault == "reordered":
            drafts.req_ids.reverse()
            drafts.draft_token_ids.reverse()
        return None if fault == "dropped" else drafts

    executor.take_draft_token_ids = faulty
    return run_jobs(llm, jobs), faults


@pytest.mark.ranks(2)
@pytest.mark.release
def test_ten_thousand_tokens_with_faulty_snapshots_and_two_stages(models):
    """Synthetic acceptance takes nearly every draft that the device is left with."""
    pattern = "([0-4][a-e]){125}"  # A draft is valid only in its own place.
    jobs = []
    for i in range(40):
        params = dict(temperature=i % 2, seed=i, max_tokens=300)
        jobs.append(guided({"regex": pattern}, [5 + i], arrives=i, **params))
        jobs += [greedy([5 + i], 20, arrives=9 * i)] * (i % 4 == 0)
    options = dict(
        overlay="1",
        pipeline_parallel_size=2,
        enforce_eager=True,
        max_model_len=320,
        max_num_seqs=16,
        max_num_batched_tokens=64,
        speculative_config=NGRAM | SYNTHETIC,
    )
    with Engine(models("dense"), **options) as engine:
        run, faults = engine.call(_run_with_faults, jobs)
    assert min(faults.values()) > 10
    num_guided = 0
    for (index, _), completion in run.completions.items():
        if "structured_outputs" in jobs[index].params:
            assert re.fullmatch(pattern, completion.text)
            num_guided += len(completion.token_ids)
        else:
            assert completion.finish[0] == "length"
    assert (len(run.completions), run.leaked_blocks) == (len(jobs), 0)
    assert num_guided >= 10_000
    assert run.acceptance > 0.2
