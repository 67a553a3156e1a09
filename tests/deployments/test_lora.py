"""LoRAs burst together with the base model, and come and go under traffic."""

import functools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.conftest import HAS_GPU
from tests.deployments.checks import assert_same_in_bursts
from tests.deployments.loras import EVERY, LINEAR, merge, write_lora
from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same, run_jobs
from tests.support.grammars import guided
from tests.support.mixes import greedy, random_mix
from vllm_overlay.errors import OverlayError

OPTIONS = dict(
    enable_lora=True, max_loras=2, max_lora_rank=8, enable_lora_embedding_modules=True
)


@pytest.fixture(scope="module")
def loras(models, tmp_path_factory):
    """More than fit in the engine at once."""
    write = functools.partial(
        write_lora, models("dense"), tmp_path_factory.mktemp("loras")
    )
    return [write(1, EVERY), write(2, LINEAR, rank=8), write(7, ["lm_head", "v_proj"])]


@pytest.fixture(scope="module")
def stock(models):
    with Engine(models("dense"), overlay="0", **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="module")
def overlay(models):
    with Engine(models("dense"), steps=4, **OPTIONS) as engine:
        yield engine


def mix(seed, loras, num_jobs=10):
    rng, jobs = random.Random(seed), random_mix(seed, num_jobs)
    for job in jobs:
        job.lora = rng.choice([None, *loras])
        job.params.pop("prompt_logprobs", None)  # vLLM refuses, with an LM-head LoRA.
    return jobs


def one_each(loras, max_tokens=16, **params):
    jobs = [greedy([5, 6, 7], max_tokens, **params) for _ in loras]
    for job, lora in zip(jobs, loras):
        job.lora = lora
    return jobs


@pytest.mark.skipif(HAS_GPU, reason="bfloat16 rounds merged weights otherwise")
@pytest.mark.release
def test_each_row_gets_its_own_loras_weights(models, overlay, loras):
    in_batch = [loras[0], None, loras[1], loras[0]]
    run = overlay.run(one_each(in_batch, 10))
    found = [run.completions[row, 0].token_ids for row in range(4)]
    for lora, token_ids in zip(in_batch, found):
        model = AutoModelForCausalLM.from_pretrained(models("dense"), dtype="float32")
        model = merge(model, lora) if lora else model
        logits = model(torch.tensor([[5, 6, 7, *token_ids[:-1]]])).logits[0, 2:]
        assert logits.argmax(dim=-1).tolist() == token_ids
    assert len(set(map(tuple, found))) == 3
    assert (run.counts["turns"], run.stock_reasons) == (3, set())


def _run_while_loras_come_and_go(llm, jobs, loras):
    def after_step(llm, step):
        lora = loras[step % len(loras)]
        if step % 2:
            llm.llm_engine.add_lora(lora)  # It evicts one, which is often in use.
        else:
            llm.llm_engine.remove_lora(lora.lora_int_id)

    return run_jobs(llm, jobs, after_step)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(0, marks=pytest.mark.release),
        *(pytest.param(n, marks=pytest.mark.extended) for n in range(1, 4)),
    ],
)
def test_loras_are_loaded_and_unloaded_under_traffic(overlay, stock, loras, seed):
    jobs = mix(seed, loras)
    jobs.append(guided({"regex": "[a-z]{20}"}, arrives=2))
    jobs[-1].lora = loras[0]
    run = overlay.call(_run_while_loras_come_and_go, jobs, loras)
    assert_same_in_bursts(jobs, run, stock.run(jobs))


@pytest.mark.release
def test_vllms_own_steps_get_their_mapping_back(overlay, stock, loras):
    """Each turn opens with the same batch, and its burst is of another."""
    jobs = one_each([loras[0]], 6, logprob_token_ids=[5]) + one_each(
        [None, loras[2]], 24
    )
    run = overlay.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.counts["stock:sampling_parameter"] == 6


def _run_after_a_reload(llm, jobs):
    llm.collective_rpc("reload_weights")  # With LoRA, vLLM reloads layer by layer.
    return run_jobs(llm, jobs)


@pytest.mark.release
def test_bursts_go_on_after_a_weight_reload(overlay, stock, loras):
    jobs = one_each([loras[0], None], 8, logprobs=0)
    assert_same_in_bursts(
        jobs, overlay.call(_run_after_a_reload, jobs), stock.run(jobs)
    )


def _sample_in_chunks():
    from vllm_overlay.worker.graphs import sample

    sample._MAX_HEAD_LOGITS = 4


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [
        dict(specialize_active_lora=True, before=_sample_in_chunks),
        dict(enable_prompt_embeds=True),  # The prepare graph runs the embedding.
        pytest.param(dict(tensor_parallel_size=2), marks=pytest.mark.ranks(2)),
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_settings(models, stock, loras, options):
    jobs = one_each([None, *loras[:2]] * 2, logprobs=1) + mix(5, loras, 6)
    with Engine(models("dense"), steps=4, **OPTIONS, **options) as engine:
        assert_same_in_bursts(jobs, engine.run(jobs), stock.run(jobs))


@pytest.mark.extended
@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
def test_with_drafts(models, stock, loras, method):
    jobs = one_each([None, *loras, loras[0]], logprobs=1)
    with drafting_engine(models, method, steps=4, **OPTIONS) as engine:
        run = engine.run(jobs)
    assert_same_in_bursts(jobs, run, stock.run(jobs))
    assert run.counts["spec:draft_tokens"] > 0


@pytest.mark.extended
@pytest.mark.parametrize("name", ["vision", "mamba"])
def test_other_kinds_of_model(models, tmp_path, name):
    lora = write_lora(models(name), tmp_path, 1, ["q_proj", "down_proj"])
    jobs, runs = one_each([lora, None], 40, logprobs=1), []
    for mode in "strict", "0":
        options = dict(steps=4, max_num_seqs=2, enable_lora=True)
        with Engine(models(name), mode, **options) as engine:
            runs.append(engine.run(jobs))
    assert_same_in_bursts(jobs, *runs)
    assert len({tuple(each.token_ids) for each in runs[0].completions.values()}) == 2


def _plant_base_forward():
    from vllm_overlay.worker.adapters.lora import Lora

    Lora.count_active = lambda self, slots: 0


def _plant_stale_head():
    from vllm_overlay.worker.adapters.lora import Lora

    prepare_logits = Lora.prepare_logits
    Lora.prepare_logits = lambda self, slots: prepare_logits(self, slots * 0)


def _plant_stale_tokens():
    from vllm_overlay.worker.adapters.lora import Lora

    prepare = Lora.prepare
    Lora.prepare = lambda self, inputs: prepare(
        self, inputs._replace(token_rows=inputs.token_rows * 0)
    )


@pytest.mark.extended
@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (_plant_base_forward, "a whole turn.*hidden states"),
        (_plant_stale_head, "temperature .*LoRAs by logit"),
        (_plant_stale_tokens, "input preparation.*LoRAs by token"),
    ],
)
def test_the_self_check_sees_a_wrong_lora(models, plant, message):
    with pytest.raises(OverlayError, match=message):
        Engine(models("dense"), before=plant, **OPTIONS)
