"""DFlash and DSpark, which draft a block in one pass, beside stock's."""

import functools
import random

import pytest
import torch
import transformers as hf

from tests.conftest import HAS_GPU
from tests.hybrid.engines import hybrid_engine
from tests.hybrid.models import save_hybrid
from tests.media.prompts import image
from tests.support.drafters import drafting_engine, write_block_head
from tests.support.engine import (
    BLOCK_SIZE,
    MAX_MODEL_LEN,
    count_launches,
    runner_of,
)
from tests.support.interruptions import (
    STEPS,
    assert_same_drafts,
    check_abort,
    check_preemption,
    check_stops,
    sampled,
)
from tests.support.mixes import greedy, random_prompt

PROBABILISTIC = {"draft_sample_method": "probabilistic", "num_speculative_tokens": 2}
# Wrong drafts reach the output, so this compares greedy drafts themselves.
SYNTHETIC = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}
CASES = {
    "dflash": ("dflash", PROBABILISTIC),
    "dspark": ("dspark", PROBABILISTIC),
    "dflash2": ("dflash2", PROBABILISTIC),
    "sliding_greedy": ("dflash_sliding", SYNTHETIC),
    "dspark_top_k_greedy": ("dspark", SYNTHETIC | {"dspark_draft_topk": 8}),
}
release, extended = pytest.mark.release, pytest.mark.extended


def prompt(length):
    return random_prompt(random.Random(length), length)


def guard_request_state():
    """Slot -1 of the drafter's temperatures and seeds becomes a canary."""
    from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

    load_model = DFlashSpeculator.load_model

    def guarded(drafter, target):
        drafter.canaries = []
        for name in "temperature", "seeds":
            values = getattr(drafter, name)
            memory = values.new_full((4 + len(values),), 77)
            setattr(drafter, name, memory[4:].zero_())
            drafter.canaries.append(memory[:4])
        load_model(drafter, target)

    DFlashSpeculator.load_model = guarded


def start(models, case, **options):
    options = dict(max_num_seqs=4, per_request_spec_decode_metrics="detailed") | options
    return drafting_engine(models, *CASES[case], **options)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, marks=release if case == "dflash" else extended)
        for case in CASES
    ],
)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def engines(models, case):
    with (
        start(models, case, steps=STEPS, before=guard_request_state) as overlay,
        start(models, case, overlay="0", enforce_eager=True) as stock,
    ):
        yield overlay, stock


def check(engines, jobs, reasons=frozenset()):
    run, expected = (engine.run(jobs) for engine in engines)
    assert_same_drafts(jobs, run, expected)
    assert run.draft_counts == expected.draft_counts
    assert run.stock_reasons == reasons
    assert 0.02 < run.acceptance < 0.9
    return run


def test_drafts_are_stocks_beside_arrivals_and_chunks(engines):
    lengths = 3, 58, 7, 20
    jobs = [sampled(prompt(n), 16, arrives=i, seed=n) for i, n in enumerate(lengths)]
    run = check(engines, jobs)
    assert run.counts["graph"] > 2 * run.counts["turns"]


def _draft_in_chunks_of_five():
    from vllm.v1.worker.gpu.spec_decode import speculator

    speculator.MAX_GREEDY_DRAFT_LOGITS = 5  # This cuts through a request's block.


@release
def test_greedy_drafts_are_the_same_in_chunks(models):
    jobs = [sampled(prompt(n), 12, seed=n) for n in (3, 9, 7)]
    case, before = "sliding_greedy", _draft_in_chunks_of_five
    with (
        start(models, case, steps=STEPS, before=before) as overlay,
        start(models, case, overlay="0", enforce_eager=True) as stock,
    ):
        assert check((overlay, stock), jobs).counts["graph"] > 0


def test_a_stop_at_every_position(engines):
    assert check_stops(*engines, sampled(prompt(4), 9)).stock_reasons == set()


@pytest.mark.parametrize("num_steps", range(1, STEPS + 2))
def test_an_abort_and_a_preemption_at_every_position(engines, num_steps):
    jobs = [sampled(prompt(10 + num_steps), 18), sampled(prompt(5), 8, seed=num_steps)]
    check_abort(*engines, jobs, num_steps)
    assert check_preemption(*engines, jobs, num_steps).stock_reasons == set()


def _canaries(llm):
    return {
        value for each in runner_of(llm).speculator.canaries for value in each.tolist()
    }


def test_a_parked_row_spares_the_prefix_that_others_share(engines):
    """It runs at position 0, whose KV in the drafter is theirs too."""
    shared = prompt(2 * BLOCK_SIZE + 3)
    run = check(engines, [sampled(shared, 2), sampled(prompt(6), 24)])
    assert run.counts["graph"] > STEPS
    run = check(engines, [sampled(shared, 24, seed=1)])
    assert run.counts["cache_hits"] >= BLOCK_SIZE
    assert engines[0].call(_canaries) == {77}


def test_greedy_output_is_transformers_up_to_max_model_len(models, case, engines):
    if "greedy" in case:
        pytest.skip("it accepts wrong drafts on purpose")
    jobs = [greedy(prompt(n), 9) for n in (1, MAX_MODEL_LEN - 7)]
    run = engines[0].run(jobs)
    assert run.stock_reasons == set()
    model = hf.AutoModelForCausalLM.from_pretrained(
        models("dense"), dtype=torch.float32
    )
    for index, job in enumerate(jobs):
        tokens = run.completions[index, 0].token_ids
        logits = model(torch.tensor([job.prompt + tokens])).logits[0]
        assert logits[len(job.prompt) - 1 : -1].argmax(-1).tolist() == tokens
    assert len(tokens) == 7


@pytest.mark.skipif(HAS_GPU, reason="only the host platform counts launches")
def test_launches_are_few_and_none_waits(engines):
    counts = engines[0].call(count_launches, [greedy([5] * 3, 12), greedy([6] * 9, 12)])
    assert counts["mixed_launches"] / counts["mixed_steps"] <= 10
    assert counts["waits"] == 0
    assert counts["launches"] == 4 * (counts["steps"] + counts["turns"]) > 0


@extended
def test_long_rows_and_more_queries_than_the_buffers_hold(models):
    """One row spans two of the input kernel's programs. Each drafts 15 tokens."""
    options = dict(max_model_len=256, max_num_batched_tokens=192, max_num_seqs=16)
    options["per_request_spec_decode_metrics"] = "detailed"
    drafts = PROBABILISTIC | {"num_speculative_tokens": 15}
    with (
        drafting_engine(models, "dflash", drafts, steps=STEPS, **options) as overlay,
        drafting_engine(
            models, "dflash", drafts, overlay="0", enforce_eager=True, **options
        ) as stock,
    ):
        jobs = [sampled(prompt(5), 12), sampled(prompt(150), 12, arrives=1)]
        check((overlay, stock), jobs)


@extended
@pytest.mark.ranks(2)
def test_tensor_parallelism(models):
    with (
        start(models, "dspark", steps=STEPS, tensor_parallel_size=2) as overlay,
        start(models, "dspark", overlay="0", enforce_eager=True) as stock,
    ):
        check((overlay, stock), [sampled(prompt(3), 16), sampled(prompt(9), 9, 1)])


@extended
def test_a_burst_is_no_longer_than_a_drafters_sliding_window(models):
    """Or its first steps would get no blocks in that window's KV."""
    with (
        start(models, "sliding_greedy", steps=32) as overlay,
        start(models, "sliding_greedy", overlay="0", enforce_eager=True) as stock,
    ):
        check((overlay, stock), [sampled(prompt(30), 60)])


@extended
def test_with_a_hybrid_target_and_an_image(tmp_path):
    """Qwen3.5 is what most published DFlash drafters are for."""
    folder = str(save_hybrid("qwen3.5", tmp_path / "qwen3.5"))
    drafts = PROBABILISTIC | dict(method="dflash")
    drafts["model"] = write_block_head(folder, "dflash_sliding")
    start = functools.partial(hybrid_engine, lambda name: folder, "qwen3.5", drafts)
    jobs = [sampled(image(0), 40), sampled(prompt(20), 7), sampled(prompt(9), 30, 1)]
    with start(steps=STEPS) as overlay, start(overlay="0", enforce_eager=True) as stock:
        run = check((overlay, stock), jobs, {"no_ragged_graphs"})
        check_preemption(overlay, stock, jobs[:2], STEPS + 1)
    assert run.counts["graph"] > run.counts["turns"]


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_on_the_gpus_own_kernels(models, name):
    jobs = [sampled(prompt(n), n // 2 + 5, i, n) for i, n in enumerate([3, 58, 7, 20])]
    with (
        start(models, name, steps=STEPS) as overlay,
        start(models, name, overlay="0") as stock,
    ):
        check((overlay, stock), jobs)


def let_parked_rows_store():
    from vllm_overlay.worker.graphs.block_draft import BlockDraftGraphs

    worst_batch = BlockDraftGraphs._worst_batch

    def all_live(graphs, shape, num_rows):
        batch = worst_batch(graphs, shape, num_rows)
        batch.idx_mapping = graphs._buffers.idx_mapping[:num_rows]
        return batch

    BlockDraftGraphs._worst_batch = all_live


def skip_the_kv_of_prompts():
    from vllm_overlay.worker.graphs import block_draft

    block_draft._StoreThenDraft.replay = lambda graphs: graphs.draft.replay()


@pytest.mark.parametrize(
    "plant",
    [
        pytest.param(let_parked_rows_store, marks=release),
        pytest.param(skip_the_kv_of_prompts, marks=extended),
    ],
)
def test_the_self_check_catches_a_fault_in_the_drafters_kv(models, plant):
    with pytest.raises(Exception, match="KV of"):
        start(models, "dflash", before=plant, max_num_seqs=3)
