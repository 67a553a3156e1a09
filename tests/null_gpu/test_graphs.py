"""What only CUDA's own allocator, capture rules and attention metadata can show."""

from unittest.mock import patch

import pytest
import torch

from tests.null_gpu.build import environment
from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same, assert_same_output
from tests.support.mixes import greedy, random_mix

pytestmark = pytest.mark.release

JOBS = [greedy([5, 6, 7] * 5, 20), greedy([9, 8], 20, arrives=2, logprobs=1)]


def on_h100(**options):
    return dict(env=environment("h100"), is_spawned=True, steps=4) | options


@pytest.fixture(scope="module")
def stock(models):
    with Engine(models("dense"), **on_h100(overlay="0")) as engine:
        yield engine


def as_with_micro_batches():
    """The drafter builds its own metadata, for fewer rows than the shape's."""
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    from vllm_overlay.worker.graphs import draft

    DraftModelSpeculator.can_reuse_target_attn_metadata = property(
        lambda self: False, lambda self, value: None
    )
    draft._RAGGED_ROWS = (4,)


def test_tokens_are_stocks_with_a_drafter_that_builds_its_own_metadata(models, stock):
    jobs = JOBS + random_mix(0, 8)
    for job in jobs:
        job.params |= {"temperature": 0, "n": 1}
    options = on_h100(before=as_with_micro_batches)
    with drafting_engine(models, "eagle3", **options) as engine:
        run = engine.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.stock_reasons <= {"prompt_logprobs"}
    assert len(set(run.completions[0, 0].token_ids)) > 10


FOUND = {}


def _cublas_workspaces():
    """The addresses of those that the capture streams hold. Each takes 32 MiB."""
    blocks = (
        (block["address"], block["size"])
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "active_allocated" and segment["stream"]
    )
    return {address for address, size in blocks if size == 32 << 20}


def plant_a_stale_schedule_and_a_host_read():
    from vllm_overlay.worker import runner
    from vllm_overlay.worker.adapters.flash_attention import FlashAttention
    from vllm_overlay.worker.graphs import sample

    sound_sample, capture_and_check = sample.sample, runner.capture_and_check

    def reading(runner, slots, buffers, kind, *args):
        if kind.num_logprobs == 0:
            buffers.num_rows.item()
        return sound_sample(runner, slots, buffers, kind, *args)

    def noting(turns, check):
        FOUND["workspaces"] = _cublas_workspaces()
        with patch("vllm_overlay.worker.self_check.verdict.logger") as logger:
            capabilities = capture_and_check(turns, check)
        FOUND["errors"] = [str(c.kwargs["exc_info"]) for c in logger.error.mock_calls]
        return capabilities

    FlashAttention.prepare = lambda adapter, inputs: None
    sample.sample, runner.capture_and_check = reading, noting


def _after_falling_back(llm):
    import gc

    gc.unfreeze()
    gc.collect()
    return FOUND["errors"], FOUND["workspaces"], _cublas_workspaces()


def test_a_stale_schedule_is_caught_and_vllms_graphs_keep_their_memory(models, stock):
    options = on_h100(overlay="1", before=plant_a_stale_schedule_and_a_host_read)
    with Engine(models("dense"), **options) as engine:
        (*captures, turn), before, after = engine.call(_after_falling_back)
        run = engine.run(JOBS)
    assert len(captures) == 3
    assert turn.startswith("hidden states in step 0")
    assert before
    assert before <= after
    assert_same_output(JOBS, run, stock.run(JOBS))
    assert (run.counts["graph"], run.stock_reasons) == (0, {"self_check"})


def _capture_all_reduces(llm, count):
    """As rank 0 of two whose buffers are both here. Returns how many it took."""
    from torch.utils._python_dispatch import _disable_current_modes
    from vllm import _custom_ops as ops
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce

    with _disable_current_modes():
        rank_data, meta, tensor = (
            torch.zeros(size, device="cuda") for size in (2 << 20, 1 << 20, 64)
        )
        pointers = [meta.data_ptr()] * 2
        comm = CustomAllreduce.__new__(CustomAllreduce)
        vars(comm).update(
            _ptr=ops.init_custom_ar(pointers, rank_data.view(torch.uint8), 0, True),
            **dict.fromkeys(["_IS_CAPTURING", "_capture_registered"], True),
            **dict.fromkeys(["disabled", "mnnvl_only", "batch_invariant"], False),
            world_size=2,
            max_size=1 << 20,
        )
        ops.register_buffer(comm._ptr, pointers)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            taken = sum(
                comm.custom_all_reduce(tensor) is not None for _ in range(count)
            )
        FOUND["graph"], comm.disabled = graph, True
        handles, offsets = [[0] * 64 * taken] * 2, [[0] * taken] * 2
        ops.register_graph_buffers(comm._ptr, handles, offsets)
    return taken


def test_more_captured_all_reduces_than_their_table_holds(stock):
    assert 60_000 < stock.call(_capture_all_reduces, 70_000) < 65_536
