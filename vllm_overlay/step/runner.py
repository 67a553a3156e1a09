"""vLLM's GPU model runner, which also runs the bursts that the scheduler plans."""

import copy
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.distributed.parallel_state import graph_capture
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.errors import OverlayError
from vllm_overlay.log import logger
from vllm_overlay.settings import read_settings
from vllm_overlay.step.decode import DecodeStep
from vllm_overlay.step.eligibility import why_model_is_stock
from vllm_overlay.step.kinds import Capabilities, all_kinds
from vllm_overlay.step.output import AsyncTurnOutput
from vllm_overlay.step.self_check import check_prepare, check_sampling
from vllm_overlay.turn.messages import Burst, Turn
from vllm_overlay.turn.pacing import Average


class _PendingBurst(NamedTuple):
    burst: Burst
    prompt_step: AsyncModelRunnerOutput | None
    sent_early: Collection[str]


class BurstRunner(GPUModelRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.capabilities = Capabilities(why_none="no_full_graphs")
        self.decode_step: DecodeStep | None = None
        self._pending: _PendingBurst | None = None
        self._turn_start = 0.0
        self._launch_time = Average()

    # A turn: the engine calls these two, one straight after the other.

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self._turn_start = time.perf_counter()
        if not isinstance(scheduler_output, Turn):
            return super().execute_model(scheduler_output, *args, **kwargs)

        burst, early_part = scheduler_output.burst, scheduler_output.early_part
        if not burst.follows_prompts:
            # With no tokens, vLLM updates its requests and blocks, and runs nothing.
            updates = copy.copy(scheduler_output)
            updates.total_num_scheduled_tokens = 0
            super().execute_model(updates)
            self._pending = _PendingBurst(burst, None, ())
            return None

        super().execute_model(scheduler_output, *args, **kwargs)
        prompt_step = super().sample_tokens(None)
        assert isinstance(prompt_step, AsyncModelRunnerOutput)
        sent_early = early_part.num_scheduled_tokens if early_part else ()
        self._pending = _PendingBurst(burst, prompt_step, sent_early)
        return prompt_step if early_part else None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        pending, self._pending = self._pending, None
        output: Any
        if pending is None:
            output = super().sample_tokens(grammar_output)
        else:
            output = self._launch(*pending)
        if self.decode_step is not None:  # Warm-up is no guide.
            self._launch_time.add(time.perf_counter() - self._turn_start)
        return output

    def _launch(
        self,
        burst: Burst,
        prompt_step: AsyncModelRunnerOutput | None,
        sent_early: Collection[str],
    ) -> AsyncTurnOutput:
        assert self.decode_step is not None
        num_rows = len(burst.req_ids)
        slots = map(self.req_states.req_id_to_index.__getitem__, burst.req_ids)
        started = torch.cuda.Event(enable_timing=True)
        finished = torch.cuda.Event(enable_timing=True, blocking=True)
        started.record(self.main_stream)
        self.decode_step.run(
            np.fromiter(slots, np.intp, num_rows), burst.sampler, burst.num_steps
        )
        results = self.decode_step.buffers.download(
            num_rows, burst.num_steps, burst.num_logprobs
        )
        finished.record(self.main_stream)
        return AsyncTurnOutput(
            burst,
            results,
            started,
            finished,
            self._launch_time.seconds,
            prompt_step,
            sent_early,
        )

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if self.decode_step is None:
            return
        for new in scheduler_output.scheduled_new_reqs:
            assert new.sampling_params is not None
            slot = self.req_states.req_id_to_index[new.req_id]
            max_len = min(self.req_states.max_seq_len[slot], self.max_model_len)
            self.decode_step.slots.add_request(slot, new.sampling_params, max_len)

    # Start-up and shutdown

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        num_bytes = super().capture_model(profile_only=profile_only)
        if reason := why_model_is_stock(self):
            self.capabilities = Capabilities(why_none=reason)
            return num_bytes
        free_before = torch.accelerator.get_memory_info()[0]
        self.capabilities = self._capture_and_check(check=not profile_only)
        torch.accelerator.empty_cache()
        num_bytes += max(free_before - torch.accelerator.get_memory_info()[0], 0)
        if profile_only or self.capabilities.why_none:
            self.decode_step = None
        return num_bytes

    def _capture_and_check(self, check: bool) -> Capabilities:
        step = self.decode_step = DecodeStep(self)
        if not step.shapes:
            return Capabilities(why_none="no_full_graphs")
        limit = self.model_config.max_logprobs
        wanted = all_kinds(
            self.vocab_size if limit < 0 else min(limit, self.vocab_size)
        )
        with (
            freeze_gc_for_cudagraph_capture(),
            graph_capture(self.device, step.manager.capture_stream),
        ):
            if not _succeeds("input preparation", step.capture_prepare):
                return Capabilities(why_none="self_check")
            kinds = [k for k in wanted if _succeeds(k, step.capture_sampling, k)]
        torch.accelerator.synchronize()
        # Only now are the graphs' all-reduce buffers registered.
        if check:
            if not _succeeds("input preparation", check_prepare, step):
                return Capabilities(why_none="self_check")
            kinds = [k for k in kinds if _succeeds(k, check_sampling, step, k)]
        failed = tuple(kind for kind in wanted if kind not in kinds)
        return Capabilities(len(step.shapes), tuple(kinds), failed)

    def shutdown(self) -> None:
        self.decode_step = None
        super().shutdown()


def _succeeds(graph_name: object, action: Callable[..., None], *args: Any) -> bool:
    try:
        action(*args)
    except Exception as error:
        message = f"vllm-overlay: the graph for {graph_name} failed its self-check"
        if read_settings().strict:
            raise OverlayError(
                f"{message}, and VLLM_OVERLAY=strict: {error}"
            ) from error
        logger.exception("%s. vLLM's own path takes its place.", message)
        return False
    return True
