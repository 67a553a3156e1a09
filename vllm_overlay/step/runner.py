"""vLLM's GPU model runner, which also runs the bursts that the scheduler plans."""

import copy
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.parallel_state import graph_capture
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_overlay.draft.self_check import check_drafter
from vllm_overlay.errors import OverlayError
from vllm_overlay.graphs.runner import RaggedRunner
from vllm_overlay.log import logger
from vllm_overlay.settings import read_settings
from vllm_overlay.step.eligibility import why_model_is_stock
from vllm_overlay.step.graphed import GraphedStep, Staged
from vllm_overlay.step.kinds import Capabilities, Sampling, all_kinds
from vllm_overlay.step.output import AsyncTurnOutput, Opening
from vllm_overlay.step.self_check import check_prepare, check_sampling
from vllm_overlay.turn.messages import Turn
from vllm_overlay.turn.pacing import Average


class BurstRunner(RaggedRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.capabilities = Capabilities(why_none="no_full_graphs")
        self.graphed_step: GraphedStep | None = None
        self._staged: Staged | None = None
        self._pending: tuple[Turn, Opening | None] | None = None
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

        turn = scheduler_output
        output: Any = None
        if isinstance(turn.opening, str):
            super().execute_model(turn, *args, **kwargs)
            output = super().sample_tokens(None)
        else:
            # With no token total, vLLM updates its requests, and runs nothing.
            updates = copy.copy(turn)
            updates.total_num_scheduled_tokens = 0
            super().execute_model(updates)
            if turn.opening:
                output = self._launch(turn.opening, is_burst=False)
        sent_early = turn.early_part.num_scheduled_tokens if turn.early_part else ()
        self._pending = turn, output and Opening(output, sent_early)
        return output if sent_early else None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        (turn, opening), self._pending = self._pending or (None, None), None
        output: Any
        if turn is None:
            output = super().sample_tokens(grammar_output)
        elif (burst := turn.burst) is None:
            assert opening is not None
            output = opening.output
        else:
            assert self.graphed_step is not None
            if opening:
                self._staged = self.graphed_step.stage_decode(*burst[:2])
            output = self._launch(burst.sampling, is_burst=True, opening=opening)
        if self.graphed_step is not None:  # Warm-up is no guide.
            self._launch_time.add(time.perf_counter() - self._turn_start)
        return output

    def _launch(
        self, sampling: Sampling, is_burst: bool, opening: Opening | None = None
    ) -> AsyncTurnOutput:
        """Run what is staged."""
        step, staged = self.graphed_step, self._staged
        assert step is not None
        assert staged is not None
        num_steps = int(staged.rows.num_steps.max())
        started = torch.cuda.Event(enable_timing=True) if is_burst else None
        finished = torch.cuda.Event(enable_timing=True, blocking=True)
        if started:
            started.record(self.main_stream)
        step.run(staged, sampling.kind, num_steps)
        results = step.buffers.download(
            len(staged.req_ids), num_steps, sampling.num_logprobs
        )
        finished.record(self.main_stream)
        return AsyncTurnOutput(
            staged.req_ids,
            staged.rows.num_drafts,
            results,
            started,
            finished,
            self._launch_time.seconds,
            opening,
        )

    # vLLM calls these three in this order, at the start of every step.

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        if self.graphed_step is None:
            return
        for new in scheduler_output.scheduled_new_reqs:
            assert new.sampling_params is not None
            slot = self.req_states.req_id_to_index[new.req_id]
            max_len = min(self.req_states.max_seq_len[slot], self.max_model_len)
            self.graphed_step.slots.add_request(slot, new.sampling_params, max_len)

    def apply_admission_writes(self) -> None:
        """Put off to `update_requests`, where they can share a launch."""

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().update_requests(scheduler_output)
        turn = scheduler_output
        if isinstance(turn, Turn) and not isinstance(turn.opening, str):
            assert self.graphed_step is not None
            if turn.opening:
                first = copy.copy(turn)
                first.total_num_scheduled_tokens = sum(
                    turn.num_scheduled_tokens.values()
                )
                self._staged = self.graphed_step.stage_mixed(first)
            else:
                assert turn.burst is not None
                self._staged = self.graphed_step.stage_decode(*turn.burst[:2])
        if scheduler_output.scheduled_new_reqs:
            super().apply_admission_writes()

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
            self.graphed_step = None
        return num_bytes

    def _capture_and_check(self, check: bool) -> Capabilities:
        step = self.graphed_step = GraphedStep(self)
        if not step.shapes:
            return Capabilities(why_none="no_full_graphs")
        if not check:  # Only memory is measured, and the largest graphs decide that.
            step.shapes, step.ragged_shapes = step.shapes[-1:], []
        limit = self.model_config.max_logprobs
        wanted = all_kinds(
            self.vocab_size if limit < 0 else min(limit, self.vocab_size),
            has_drafts=step.drafter is not None,
        )
        with (
            freeze_gc_for_cudagraph_capture(),
            graph_capture(self.device, step.manager.capture_stream),
        ):
            if not _succeeds("input preparation", step.capture_prepare) or (
                step.drafter and not _succeeds("drafting", step.capture_drafter)
            ):
                return Capabilities(why_none="self_check")
            kinds = [k for k in wanted if _succeeds(k, step.capture_sampling, k)]
        torch.accelerator.synchronize()
        # Only now are the graphs' all-reduce buffers registered.
        if check:
            if not _succeeds("input preparation", check_prepare, step) or (
                step.drafter and not _succeeds("drafting", check_drafter, step)
            ):
                return Capabilities(why_none="self_check")
            kinds = [k for k in kinds if _succeeds(k, check_sampling, step, k)]
        failed = tuple(kind for kind in wanted if kind not in kinds)
        return Capabilities(
            len(step.shapes), self.max_ragged_tokens(), tuple(kinds), failed
        )

    def shutdown(self) -> None:
        self.graphed_step = None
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
