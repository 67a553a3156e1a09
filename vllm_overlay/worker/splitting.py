"""Has a runner's micro-batches planned by `ubatch.plan`."""

import numpy as np
from vllm.config import CUDAGraphMode
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner
from vllm.v1.worker.ubatch_utils import UBatchSlices

from vllm_overlay.ubatch.planner import Batch, Split, plan


class Splitter:
    """Answers vLLM's runner on whether and where a step is split."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self._runner = runner
        self.outcome: str | None = None  # of the current step: "split", or why not

    def may_split(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState | None,
        uniform_token_count: int | None,
        max_query_len: int | None,
    ) -> bool:
        runner = self._runner
        if state := batch_req_state:
            lens, drafts = state.num_scheduled_tokens, state.num_draft_tokens_np
        else:
            lens, drafts = (
                np.array([*scheduler_output.num_scheduled_tokens.values()]),
                None,
            )
        assert runner.cudagraph_manager is not None
        num_tokens = (
            state.num_tokens if state else scheduler_output.total_num_scheduled_tokens
        )
        shape = runner.cudagraph_manager.dispatch(
            len(lens), num_tokens, uniform_token_count, 0, max_query_len
        )
        batch = Batch(
            lens,
            drafts,
            int(lens.sum()),
            len(lens),
            is_decode=uniform_token_count == runner.decode_query_len,
            # Data-parallel ranks have split graphs too.
            has_whole_graph=runner.dp_size == 1 and shape.cg_mode == CUDAGraphMode.FULL,
            drafts_are_estimates=runner.adaptive_verification is not None,
        )
        split = plan(batch, runner.parallel_config.num_ubatches, runner.parallel_config)
        self.outcome = split if isinstance(split, str) else "other_rank"
        if runner.dp_size > 1 and drafts is not None:
            # The ranks have yet to agree on the cuts, so any whole decode must do.
            is_whole = (lens[drafts > 0] == runner.decode_query_len).all()
            if batch.drafts_are_estimates or not is_whole:
                self.outcome = "drafts"
        return self.outcome == "other_rank"

    def plan_slices(
        self,
        inputs: InputBatch,
        shape: BatchExecutionDescriptor,
        uniform_token_count: int | None,
    ) -> UBatchSlices:
        runner, num_ubatches, unit = self._runner, shape.num_ubatches, None
        if runner.dp_size > 1:
            # A dummy batch may be uniform in rows that are far longer than a decode.
            length = runner.decode_query_len
            unit = min(uniform_token_count or length, length)
        batch = Batch(
            # Under adaptive verification `num_scheduled_tokens` is only an upper bound.
            np.diff(inputs.query_start_loc_np[: inputs.num_reqs + 1]),
            inputs.num_draft_tokens_per_req,
            inputs.num_tokens_after_padding,
            inputs.num_reqs_after_padding,
            drafts_are_estimates=runner.adaptive_verification is not None,
            fixed_unit=unit,
        )
        split = plan(batch, num_ubatches)
        assert isinstance(split, Split), f"{split}, after agreeing to split {batch}"
        self.outcome = "split"
        return split.padded_slices
