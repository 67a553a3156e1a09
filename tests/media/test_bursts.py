"""Requests with images, video and prompt embeddings, on Qwen2-VL, beside stock."""

import pytest
import torch

from tests.media.models import check_transformers
from tests.media.prompts import OPTIONS, embeddings, image, video
from tests.support.engine import Engine, assert_same, core_of, runner_of
from tests.support.interruptions import (
    STEPS,
    check_abort,
    check_preemption,
    check_stops,
    sampled,
)
from tests.support.mixes import random_mix

KINDS = image, video, embeddings
SETTINGS = OPTIONS | dict(enable_prompt_embeds=True)


@pytest.fixture(scope="module")
def overlay(models):
    with Engine(models("vision"), steps=STEPS, **SETTINGS) as engine:
        yield engine


@pytest.fixture(scope="module")
def stock(models):
    with Engine(
        models("vision"), overlay="0", enforce_eager=True, **SETTINGS
    ) as engine:
        yield engine


def check(overlay, stock, jobs):
    run = overlay.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    return run


def test_text_never_leaves_the_fast_path(overlay, stock):
    run = check(overlay, stock, random_mix(302, 6))
    assert run.stock_reasons == {"prompt_logprobs"}


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_prompts_step_is_vllms(overlay, stock, kind):
    jobs = [sampled([9] * 5, 12), sampled(kind(0), 9, arrives=1)]
    run = check(overlay, stock, jobs)
    assert (run.stock_reasons, run.counts["stock:multimodal"]) == ({"multimodal"}, 1)
    assert run.completions[1, 0].chunks == [1, 2, 3, 3]


def test_greedy_output_is_transformers(models, overlay):
    check_transformers(overlay, models("vision"), image(1))


@pytest.mark.release
@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.extended)])
def test_a_mix_of_all_kinds(overlay, stock, seed):
    """Some prompts are chunked, and some find their image in a cache."""
    jobs = random_mix(310 + seed, 8)
    prompts = [image(3, "the tide is in " * 3, 2), video(1), embeddings(1, 60)]
    for job, prompt in zip(jobs, [*prompts, image(3), image(3), embeddings(2)]):
        job.prompt = prompt
        job.params.pop("prompt_logprobs", None)
    run = check(overlay, stock, jobs)
    assert run.stock_reasons <= {"multimodal", "prompt_logprobs"}


@pytest.mark.release
def test_a_stop_at_every_position(overlay, stock):
    check_stops(overlay, stock, sampled(image(2), 8))


@pytest.mark.release
@pytest.mark.parametrize("num_steps", range(1, 2 * STEPS + 1))
def test_an_abort_and_a_preemption_at_every_position(overlay, stock, num_steps):
    kind = KINDS[num_steps % len(KINDS)]
    jobs = [sampled(kind(num_steps), 9), sampled(image(9), 9, seed=num_steps)]
    check_abort(overlay, stock, jobs, num_steps)
    run = check_preemption(overlay, stock, jobs, num_steps)
    assert run.stock_reasons == {"multimodal"}


@pytest.mark.cuda
def test_on_the_gpus_own_kernels(overlay, stock):
    """Some rows park while their positions are shifted."""
    jobs = [sampled(kind(7), 3 + 7 * i, i) for i, kind in enumerate(KINDS)]
    jobs += [sampled([9] * 5, 30), sampled(image(8), 2, arrives=2)]
    assert check(overlay, stock, jobs).stock_reasons == {"multimodal"}
    check_preemption(overlay, stock, [sampled(image(6), 9), jobs[3]], STEPS)


def _encoder_cache(llm):
    manager = core_of(llm).scheduler.encoder_cache_manager
    held = set(runner_of(llm).encoder_cache.encoder_outputs)
    return manager.cache_size - manager.num_freeable_slots, held - set(manager.cached)


@pytest.mark.release
def test_the_encoder_cache_is_freed_for_later_images(overlay, stock):
    """Together they are several times its size."""
    jobs = [sampled(image(20 + 2 * i, count=2), 4, arrives=i) for i in range(10)]
    assert check(overlay, stock, jobs).counts["graph"] > 0
    assert overlay.call(_encoder_cache) == (0, set())


def ignore_deltas():
    from vllm_overlay.worker.adapters.default_state import DefaultState

    DefaultState.position_deltas = lambda state: None


def let_positions_go_below_zero():
    torch.Tensor.clamp_ = lambda tensor, **bounds: tensor


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        pytest.param(ignore_deltas, "positions after media", marks=pytest.mark.release),
        pytest.param(
            let_positions_go_below_zero, "parked and", marks=pytest.mark.extended
        ),
    ],
)
def test_the_self_check_catches_wrong_positions(models, plant, message):
    with pytest.raises(Exception, match=message):
        Engine(models("vision"), before=plant, max_num_seqs=3, **OPTIONS)
