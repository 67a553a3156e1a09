"""Says which of vLLM's micro-batch faults the vLLM that it imports has, as JSON.

Where the overlay is on, the batches go through its runner's hooks.
"""

import dataclasses
import json
import os
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import numpy as np
import torch

import vllm_overlay.host.worker  # noqa: F401  It installs the emulated device.

# isort: split
from vllm.config import CUDAGraphMode, ParallelConfig, VllmConfig
from vllm.v1.worker import gpu_worker, ubatching, workspace
from vllm.v1.worker.gpu import ubatch_utils
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor as Shape
from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.ubatch_utils import UBatchSlice

CPU = torch.device("cpu")
IS_PATCHED = hasattr(GPUModelRunner, "may_split")
PURE_TP = ParallelConfig(enable_dbo=True, tensor_parallel_size=2)


def batch_of(num_reqs, num_tokens, **fields):
    dummy = InputBatch.make_dummy(num_reqs, num_tokens, InputBuffers(16, 64, CPU))
    return dataclasses.replace(dummy, **fields)


def splitter_with(**attributes):
    from vllm_overlay.worker.splitting import Splitter

    usual = dict(
        parallel_config=PURE_TP,
        dp_size=1,
        decode_query_len=4,
        adaptive_verification=None,
    )
    return Splitter(SimpleNamespace(**usual | attributes))


def query_lens(batch, **attributes):
    if IS_PATCHED:
        shape = Shape(CUDAGraphMode.NONE, batch.num_tokens, None, num_ubatches=2)
        slices = splitter_with(**attributes).plan_slices(batch, shape, None)
    else:
        slices = ubatch_utils.create_ubatch_slices(batch, 2)
    return [sliced(batch, ubatch).num_scheduled_tokens.tolist() for ubatch in slices]


def sliced(batch, ubatch):
    rows = [torch.zeros(17, dtype=torch.int32) for _ in range(2)]
    return ubatch_utils._slice_input_batch(batch, ubatch, *rows)


def counts_from_before_compaction():
    """Two rows were scheduled with three drafts, and verify none."""
    batch = batch_of(
        3,
        12,
        num_scheduled_tokens=np.array([4, 4, 10]),
        num_draft_tokens_per_req=np.array([3, 3, 0]),
        query_start_loc_np=np.array([0, 1, 2, 12]),
    )
    return query_lens(batch, adaptive_verification=object()) != [[1, 1, 4], [6]]


def a_split_decode_loses_its_graph():
    graphs = SimpleNamespace(
        dispatch=lambda *_, **__: Shape(CUDAGraphMode.FULL, 32, 32)
    )
    scheduled = SimpleNamespace(
        num_scheduled_tokens=dict.fromkeys(range(32), 1), total_num_scheduled_tokens=32
    )
    allowed = not IS_PATCHED or splitter_with(
        cudagraph_manager=graphs, decode_query_len=1
    ).may_split(scheduled, None, 1, 1)
    options = dict(
        parallel_config=PURE_TP, allow_ubatching=allowed, uniform_decode=True
    )
    shape, _ = dispatch_cg_and_sync_dp(graphs, 32, 32, 1, 1, 0, **options)
    return shape.cg_mode != CUDAGraphMode.FULL


def drafts_are_cut_apart():
    batch = batch_of(9, 36, num_draft_tokens_per_req=np.full(9, 3))
    return query_lens(batch) != [[4] * 4, [4] * 5]


def a_second_half_has_stale_counts():
    batch = batch_of(1, 10, num_computed_tokens_np=np.array([20]))
    second = sliced(batch, UBatchSlice(slice(0, 1), slice(6, 10)))
    return second.num_computed_tokens_np.tolist() != [26]


def a_failure_hangs_the_sibling():
    def model(**inputs):
        ubatching.dbo_yield()
        if ubatching.dbo_current_ubatch_id() == 0:
            raise ArithmeticError
        ubatching.dbo_yield()

    config = VllmConfig()
    config.parallel_config, config.model_config = PURE_TP, SimpleNamespace(dtype=None)
    with patch.object(ubatch_utils, "get_tp_group"):
        runner = ubatch_utils.UBatchRunner(config, CPU, None, [], None, 2)
    slices = [UBatchSlice(slice(i, i + 1), slice(i, i + 1)) for i in range(2)]
    state, causes = ubatch_utils.UBatchState(slices, [object(), object()]), []

    def run():
        try:
            runner.run(model, {"positions": torch.zeros(2)}, state)
        except RuntimeError as error:
            causes.append(type(error.__cause__))

    step = threading.Thread(target=run)
    step.start()
    step.join(timeout=10 if IS_PATCHED else 1)
    return causes != [ArithmeticError]


def micro_batches_share_a_workspace():
    worker = MagicMock(device=CPU)
    worker.vllm_config.parallel_config = ParallelConfig(ubatch_size=3)
    with (
        patch.object(gpu_worker, "report_usage_stats"),
        patch.object(gpu_worker, "_num_workspace_lanes", return_value=1),
    ):
        gpu_worker.Worker._init_workspace_and_model_runner(worker)
    manager, found = workspace.current_workspace_manager(), set()
    for ubatch in range(3):
        with patch.object(workspace, "dbo_current_ubatch_id", return_value=ubatch):
            found.add(manager._get_workspace_id())
    return len(found) < 3


if __name__ == "__main__":
    faults = [
        counts_from_before_compaction,
        a_split_decode_loses_its_graph,
        drafts_are_cut_apart,
        a_second_half_has_stale_counts,
        micro_batches_share_a_workspace,
        a_failure_hangs_the_sibling,
    ]
    print(json.dumps({fault.__name__: fault() for fault in faults}), flush=True)
    os._exit(0)  # Past any thread that hangs
