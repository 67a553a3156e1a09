"""A drafter that sees the prompt's images, beside stock's."""

from pathlib import Path

import pytest
import transformers as hf

from tests.media.prompts import OPTIONS, image
from tests.support.drafters import drafting_engine
from tests.support.engine import runner_of
from tests.support.interruptions import (
    STEPS,
    assert_same_drafts,
    check_abort,
    check_preemption,
    check_stops,
    sampled,
)
from tests.support.models import TEXT


def start(models, **options):
    head = str(Path(models("vision")).with_name("multimodal_head"))
    hf.MistralConfig(
        **TEXT | {"num_hidden_layers": 1},
        architectures=["MistralForCausalLM"],
        sliding_window=None,
    ).save_pretrained(head)
    drafts = dict(model=head, num_speculative_tokens=2)
    drafts["draft_sample_method"] = "probabilistic"
    options |= OPTIONS | dict(per_request_spec_decode_metrics="detailed")
    return drafting_engine(models, "eagle", drafts, "vision", max_num_seqs=4, **options)


@pytest.fixture(scope="module")
def engines(models):
    with (
        start(models, steps=STEPS) as overlay,
        start(models, overlay="0", enforce_eager=True) as stock,
    ):
        yield overlay, stock


def _drafter_takes_media(llm):
    return runner_of(llm).speculator.supports_mm_inputs


@pytest.mark.cuda
def test_on_the_gpus_own_kernels(engines):
    test_images_and_text_get_stocks_drafts(engines)


@pytest.mark.release
def test_images_and_text_get_stocks_drafts(engines):
    jobs = [sampled(image(0), 20), sampled([9] * 5, 20), sampled(image(1), 20, 1)]
    run, expected = (engine.run(jobs) for engine in engines)
    assert_same_drafts(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    assert 0.1 < run.acceptance < 0.9
    # A ragged graph would hide the images from the drafter.
    assert run.stock_reasons == {"no_ragged_graphs"}
    assert run.counts["graph"] > 2 * run.counts["turns"]
    assert engines[0].call(_drafter_takes_media)


@pytest.mark.extended
def test_a_stop_at_every_position(engines):
    check_stops(*engines, sampled(image(2), 12))


@pytest.mark.extended
@pytest.mark.parametrize("check", [check_abort, check_preemption])
@pytest.mark.parametrize("num_steps", range(1, 2 * STEPS + 1))
def test_an_interruption_at_every_position(engines, check, num_steps):
    jobs = [sampled(image(num_steps), 22), sampled(image(9), 16, seed=num_steps)]
    assert 0 < check(*engines, jobs, num_steps).acceptance < 1
