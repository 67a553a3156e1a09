"""Faults in vLLM's own engine, which patches mend with the overlay on or off."""

import random

import pytest
import torch
import transformers as hf

from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same_output
from tests.support.grammars import guided
from tests.support.mixes import greedy, random_prompt
from tests.support.models import TEXT, make_tokenizer


def assert_greedy_in_transformers(folder, jobs, run):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for index, job in enumerate(jobs):
        tokens = run.completions[index, 0].token_ids
        with torch.no_grad():
            logits = model(torch.tensor([job.prompt + tokens[:-1]])).logits[0]
        best = logits[len(job.prompt) - 1 :]
        regrets = best.max(dim=1).values - best[range(len(tokens)), tokens]
        assert len(tokens) == job.params["max_tokens"]
        assert regrets.max() < 0.05, job


@pytest.fixture(scope="module", params=["0", "1"])
def hybrid(request, models):
    options = dict(overlay=request.param, enforce_eager=request.param == "0")
    options["per_request_spec_decode_metrics"] = "summary"
    with drafting_engine(models, "ngram", target="mamba", **options) as engine:
        yield engine


def test_short_prompts_join_a_hybrids_drafting_batch(models, hybrid):
    """Each has no state yet, and could pass for a decode with some drafts."""
    rng = random.Random(0)
    jobs = [greedy([7, 8, 7, 8, 7], 14)]
    for arrives, length in enumerate([1, 1, 2, 4, 1], 2):
        jobs.append(greedy(random_prompt(rng, length), 5, arrives))
    run = hybrid.run(jobs)
    assert run.counts["spec:draft_tokens"] > 0
    assert_greedy_in_transformers(models("mamba"), jobs, run)


def test_draft_metrics_count_nothing_past_a_stop_string(hybrid):
    """The second step accepts every draft, and reaches the length limit."""
    a = make_tokenizer().convert_tokens_to_ids("a")
    jobs = [greedy([a] * 9, 5, allowed_token_ids=[a], stop=s) for s in ("b", "aa")]
    whole, stopped = hybrid.run(jobs).completions.values()
    assert (whole.chunks, len(stopped.token_ids)) == ([1, 4], 2)
    assert whole.draft_metrics is not None
    assert stopped.draft_metrics is None


@pytest.mark.ranks(2)
@pytest.mark.timeout(300)
@pytest.mark.parametrize("overlay", ["0", pytest.param("1", marks=pytest.mark.release)])
def test_pipeline_stages_draft_without_async_scheduling(models, stock, overlay):
    repeats = dict(allowed_token_ids=[7, 8])
    jobs = [
        greedy([7, 8, 7], 20, logprobs=1, **repeats),
        greedy([7, 8] * 30, 9, arrives=1, **repeats),
        greedy([9], 12, arrives=4),
        guided({"regex": "(01){8}"}, arrives=2),
    ]
    options = dict(pipeline_parallel_size=2, async_scheduling=False, enforce_eager=True)
    with drafting_engine(models, "ngram", overlay=overlay, **options) as engine:
        run = engine.run(jobs)
    assert_same_output(jobs, run, stock.run(jobs))
    assert run.acceptance > 0


@pytest.mark.ranks(3)
@pytest.mark.release
def test_the_first_of_three_stages_has_a_token_before_it_is_fed_back(tmp_path):
    """With no drafts either, a lone request would come round a step too soon."""
    torch.manual_seed(0)
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**TEXT | {"num_hidden_layers": 3}))
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    jobs = [greedy([7, 8, 9], 12)]
    options = dict(pipeline_parallel_size=3, async_scheduling=False, enforce_eager=True)
    with Engine(str(tmp_path), overlay="0", **options) as engine:
        run = engine.run(jobs)
    assert_greedy_in_transformers(tmp_path, jobs, run)
