"""An A100's steps with prompts: their tokens, and what they ask of the kernel."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from tests.null_gpu.build import environment
from tests.null_gpu.oracle import on_vllms_path, run_on_vllms_path
from tests.support.drafters import drafting_engine
from tests.support.engine import (
    Engine,
    assert_same,
    assert_same_output,
    run_jobs,
    runner_of,
)
from tests.support.mixes import greedy

SIZES = dict(
    prefill_cudagraph_capture_token_sizes=[16, 64, 256],
    decode_cudagraph_capture_request_sizes=[1, 4, 40],
)
A100 = dict(
    env=environment("a100"),
    is_spawned=True,
    steps=4,
    max_num_seqs=40,
    max_num_batched_tokens=256,
    compilation_config=SIZES,
)
# The long prompts span two tiles, and the second shares the first's blocks.
LONG = list(range(5, 115))
JOBS = [
    greedy([5, 6, 7], 14),
    greedy(LONG, 9, arrives=2),
    greedy(LONG[:32] + LONG[:70], 9, arrives=3),
    greedy([9], 6, arrives=3),
]


@pytest.fixture(scope="module")
def a100(models):
    with Engine(models("dense"), **A100) as engine:
        yield engine


def _first_grid(llm, query_lens):
    """The kernel's in the first layer: tiles, rows or KV splits, and heads."""
    from tests.null_gpu.driver import trace

    llm.reset_prefix_cache()
    jobs = [greedy([5 + row] * length, 1) for row, length in enumerate(query_lens)]
    with tempfile.NamedTemporaryFile() as file:
        with trace(file.name):
            run_jobs(llm, jobs)
        launches = Path(file.name).read_text()
    return json.loads(re.search(r"flash_fwd_splitkv_kernel.* (\[.*\])", launches)[1])


def _first_grid_of_both(llm, batches):
    graphed = [_first_grid(llm, batch) for batch in batches]
    with on_vllms_path(llm, eager_prompts=True):
        return graphed, [_first_grid(llm, batch) for batch in batches]


@pytest.mark.release
def test_the_grid_has_no_rows_by_tiles_and_few_rows_for_few_requests(a100):
    batches = [[2, 64], [2, 65], [120] + [2] * 31, [120] + [2] * 32]
    graphed, eager = a100.call(_first_grid_of_both, batches)
    # The kernel's own tiles are of 64 queries too, so it does the same work in both.
    assert eager == [[1, 2, 2], [2, 2, 2], [2, 32, 2], [2, 33, 2]]
    assert graphed == [[1, 32 + 3, 2]] * 3 + [[1, 40 + 3, 2]]


def _self_check_with_tiles_that_see_one_key_too_many(llm):
    from unittest.mock import patch

    import torch

    from vllm_overlay.worker.adapters.query_tiles import Tiles
    from vllm_overlay.worker.self_check.compare import MismatchError
    from vllm_overlay.worker.self_check.forward import check_ragged_graph

    def wrong(tiles, *rows, cut=Tiles.cut):
        cut(tiles, *rows)
        tiles.seq_lens.add_(tiles.starts.diff() == 64)

    with (
        torch.inference_mode(),
        patch.object(Tiles, "cut", wrong),
        pytest.raises(MismatchError, match="long prompt"),
    ):
        check_ragged_graph(runner_of(llm), 256)


@pytest.mark.release
def test_the_self_check_finds_a_wrong_cut(a100):
    a100.call(_self_check_with_tiles_that_see_one_key_too_many)


@pytest.mark.release
def test_steps_with_prompts_come_from_graphs(a100):
    run = a100.run(JOBS)
    assert (run.stock_reasons, run.counts["cache_hits"]) == (set(), 32)
    expected = a100.call(run_on_vllms_path, JOBS, True)
    assert_same(JOBS, run, expected)
    assert_same_output(JOBS, a100.call(run_on_vllms_path, JOBS), expected)


@pytest.mark.extended
@pytest.mark.parametrize("method", ["eagle3", "draft_model"])
def test_a_drafter_reads_the_tiles_too(models, method):
    with drafting_engine(models, method, **A100) as engine:
        run = engine.run(JOBS)
        with_graphs = engine.call(run_on_vllms_path, JOBS)
        expected = engine.call(run_on_vllms_path, JOBS, True)
    assert run.stock_reasons == set()
    assert_same(JOBS, run, expected)
    assert_same_output(JOBS, with_graphs, expected)
    if method == "draft_model":  # Its hashes are the target's, if its metadata is.
        assert (
            min(run.acceptance, with_graphs.acceptance) > 0.8 * expected.acceptance > 0
        )
