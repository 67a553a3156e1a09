"""Models that take media in other ways than Qwen2-VL does, beside stock."""

import contextlib

import pytest

from tests.media.models import check_transformers, save_family
from tests.media.prompts import OPTIONS, audio, image, video
from tests.support.engine import Engine, assert_same
from tests.support.interruptions import (
    STEPS,
    check_abort,
    check_preemption,
    check_stops,
    sampled,
)


@contextlib.contextmanager
def engines(folder, **options):
    options |= dict(max_num_seqs=4, skip_mm_profiling=True)
    with (
        Engine(folder, steps=STEPS, **options) as overlay,
        Engine(folder, overlay="0", enforce_eager=True, **options) as stock,
    ):
        yield overlay, stock


def check(overlay, stock, jobs):
    run = overlay.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.counts["graph"] > run.counts["turns"]
    return run


def check_interruptions(overlay, stock, make_prompt):
    job = sampled(make_prompt(0), 8)
    job.params["skip_reading_prefix_cache"] = True
    check_stops(overlay, stock, job)
    for num_steps in range(1, STEPS + 2):
        jobs = [sampled(make_prompt(num_steps), 7), sampled([9] * 5, 7)]
        check_abort(overlay, stock, jobs, num_steps)
        check_preemption(overlay, stock, jobs, num_steps)


@pytest.fixture(scope="module")
def qwen3_vl(tmp_path_factory):
    folder = save_family("qwen3-vl", tmp_path_factory.mktemp("qwen3-vl"))
    with engines(folder, video_pruning_rate=0.5, **OPTIONS) as pair:
        yield pair


@pytest.mark.release
def test_an_images_deep_features_reach_no_later_step(qwen3_vl):
    jobs = [sampled(image(0), 9), sampled([9] * 5, 9), sampled([8] * 20, 6, arrives=1)]
    assert check(*qwen3_vl, jobs).stock_reasons == {"no_ragged_graphs"}


@pytest.mark.release
def test_pruning_shifts_positions_after_the_request_is_admitted(qwen3_vl):
    """The video comes in the prompt's second chunk, after a burst of the other."""
    late = video(0, num_frames=8)
    late["prompt"] = "#" * 46 + late["prompt"]
    check(*qwen3_vl, [sampled([9] * 5, 12), sampled(late, 7)])


@pytest.mark.extended
def test_pruned_videos_are_interrupted_at_every_position(tmp_path):
    """No prompt is split, since stock's own output depends on where such a one is."""
    options = OPTIONS | dict(video_pruning_rate=0.5, max_num_batched_tokens=160)
    with engines(save_family("qwen3-vl", tmp_path), **options) as pair:
        check_interruptions(*pair, video)


@pytest.mark.extended
def test_audio(tmp_path):
    folder = save_family("qwen2-audio", tmp_path)
    with engines(folder, limit_mm_per_prompt={"audio": 1}) as (overlay, stock):
        jobs = [sampled([9] * 5, 12), sampled(audio(8), 9, arrives=1)]
        run = check(overlay, stock, jobs)
        check_interruptions(overlay, stock, audio)
        check_transformers(overlay, folder, audio(9))
    assert (run.stock_reasons, run.counts["stock:multimodal"]) == ({"multimodal"}, 1)


@pytest.mark.extended
def test_placeholders_past_the_vocabulary_stay_out_of_a_bursts_padding(tmp_path):
    """Three rows are padded to four, where the prompt had its image."""
    folder = save_family("gemma3", tmp_path)
    prompt = image(0) | {"prompt": "<start_of_image>what is it"}
    with engines(folder, limit_mm_per_prompt={"image": 1}) as (overlay, stock):
        jobs = [sampled(prompt, 12), sampled([9], 9, 1), sampled([8], 9, 1)]
        assert check(overlay, stock, jobs).stock_reasons == {"no_ragged_graphs"}
