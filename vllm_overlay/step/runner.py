"""vLLM's GPU model runner, which also runs the bursts that the scheduler plans."""

import contextlib
import copy
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput

from vllm_overlay.grammar.guide import Guide, joined
from vllm_overlay.graphs.frozen import StepFingerprint
from vllm_overlay.graphs.runner import RaggedRunner
from vllm_overlay.self_check.start_up import capture_and_check
from vllm_overlay.step.eligibility import why_model_is_stock
from vllm_overlay.step.graphed import GraphedStep, Staged
from vllm_overlay.step.kinds import Capabilities, Sampling
from vllm_overlay.step.launches import Job, LaunchQueue
from vllm_overlay.step.output import AsyncTurnOutput, Opening
from vllm_overlay.turn.messages import Turn
from vllm_overlay.turn.pacing import Average


class BurstRunner(RaggedRunner):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.capabilities = Capabilities(why_none="no_full_graphs")
        self.graphed_step: GraphedStep | None = None
        self._fingerprint: StepFingerprint | None = None
        self.guide = Guide(self.vllm_config, self.req_states)
        executor = self.parallel_config.distributed_executor_backend
        self.launches = LaunchQueue(defers=executor == "uni")
        self._staged: Staged | None = None
        self._pending: tuple[Turn, Opening | None] | None = None
        self._turn_seconds = 0.0
        self._launch_time = Average()

    # A turn: the engine calls these two in order. If it has masks of its own for the
    # first step, it calls `sample_tokens` once with those, and again for the burst.

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        self._turn_seconds = 0.0
        with self._timed():
            turn = scheduler_output if isinstance(scheduler_output, Turn) else None
            self._pending = (turn, None) if turn else None
            if turn and not isinstance(turn.opening, str):
                return self._opened(turn, self.launches.submit(self._open(turn)))
            self.launches.drain()
            output = super().execute_model(scheduler_output, *args, **kwargs)
            if turn and not turn.has_structured_output_requests:
                return self._opened(turn, self._sample_as_vllm(None))
            if not scheduler_output.total_num_scheduled_tokens:
                return self.guide.with_compiled(output)
            return output

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        (turn, opening), self._pending = self._pending or (None, None), None
        with self._timed():
            if turn is None:
                output = self._sample_as_vllm(grammar_output)
            elif turn.opening and opening is None:
                return self._opened(turn, self._sample_as_vllm(grammar_output))
            elif turn.burst is None:
                assert opening is not None
                output = opening.output
            else:
                output = self.launches.submit(self._burst(turn, opening))
        # Neither the warm-up nor waiting on a grammar's steps is any guide.
        if self.graphed_step is not None and self.guide.readback is None:
            self._launch_time.add(self._turn_seconds)
        return self.guide.with_compiled(output)

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._turn_seconds += time.perf_counter() - start

    def _opened(self, turn: Turn, output: Any) -> Any:
        """Keep the first step's output for the burst. Returns it if due early."""
        sent_early = turn.early_part.num_scheduled_tokens if turn.early_part else ()
        self._pending = turn, Opening(output, sent_early) if turn.opening else None
        return output if sent_early else None

    def launch_deferred_steps(self) -> None:
        self.launches.drain()

    def _sample_as_vllm(self, grammar_output: GrammarOutput | None) -> Any:
        state = self.execute_model_state
        if not (guided := state and self.guide.select(state.input_batch.req_ids)):
            return super().sample_tokens(grammar_output)
        masks = joined(self.guide.make_masks(guided), grammar_output)
        output: Any = super().sample_tokens(masks)
        token_ids = output.sampler_output.sampled_token_ids
        columns = torch.arange(token_ids.shape[1], device=self.device)
        is_real = columns < output.num_sampled_tokens[:, None]
        self.guide.read_back(guided, token_ids.where(is_real, -1))
        return self.guide.matched(guided, output)

    def _open(self, turn: Turn) -> Job:
        # With no token total, vLLM updates its requests, and runs nothing.
        updates = copy.copy(turn)
        updates.total_num_scheduled_tokens = 0
        super().execute_model(updates)
        if isinstance(turn.opening, Sampling):
            return (yield from self._run_staged(turn.opening, is_burst=False))
        return None

    def _burst(self, turn: Turn, opening: Opening | None) -> Job:
        assert self.graphed_step is not None
        assert turn.burst is not None
        req_ids, num_steps, sampling = turn.burst
        if opening:
            self._staged = self.graphed_step.stage_decode(req_ids, num_steps)
        return (yield from self._run_staged(sampling, is_burst=True, opening=opening))

    def _run_staged(
        self, sampling: Sampling, is_burst: bool, opening: Opening | None = None
    ) -> Job:
        step, staged = self.graphed_step, self._staged
        assert step is not None
        assert staged is not None
        started = torch.cuda.Event(enable_timing=True) if is_burst else None
        finished = torch.cuda.Event(enable_timing=True, blocking=True)
        if started:
            started.record(self.main_stream)
        guided = self.guide.select(staged.req_ids)
        yield from step.run(staged, sampling.kind, guided)
        results = step.buffers.download(
            len(staged.req_ids), staged.num_steps, sampling.num_logprobs
        )
        finished.record(self.main_stream)
        output = AsyncTurnOutput(
            staged.req_ids,
            staged.rows.num_drafts,
            results,
            started,
            finished,
            self._launch_time.seconds,
            opening,
        )
        return self.guide.matched(guided, output) if guided else output

    # vLLM calls these three in this order, at the start of every step.

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        self.guide.update_requests(scheduler_output)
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

    def current_capabilities(self) -> Capabilities:
        """None are left while anything that the graphs hold has been replaced."""
        if self._fingerprint is None or not (
            self.has_new_forward() or self._fingerprint.has_changed()
        ):
            return self.capabilities
        return Capabilities(why_none="model_changed")

    # Start-up and shutdown

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        num_bytes = super().capture_model(profile_only=profile_only)
        if reason := why_model_is_stock(self):
            self.capabilities = Capabilities(why_none=reason)
            return num_bytes
        free_before = torch.accelerator.get_memory_info()[0]
        self.graphed_step = GraphedStep(self, self.guide)
        self.capabilities = capture_and_check(self.graphed_step, not profile_only)
        torch.accelerator.empty_cache()
        num_bytes += max(free_before - torch.accelerator.get_memory_info()[0], 0)
        if profile_only or self.capabilities.why_none:
            self.graphed_step = None
        else:
            self._fingerprint = StepFingerprint(self)
        if profile_only:  # vLLM's own graphs go too.
            self.own_graphs.clear()
        self._launch_time = Average()  # The self-check's steps are no guide.
        return num_bytes

    def shutdown(self) -> None:
        self.graphed_step = self._fingerprint = None
        self.guide.shutdown()
        super().shutdown()
