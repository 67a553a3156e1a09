"""The overlay's one subclass of vLLM's GPU model runner."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

from vllm_overlay.plan import Capabilities, Turn
from vllm_overlay.reasons import Reason
from vllm_overlay.support import why_config_is_stock, why_config_keeps_vllms_graphs
from vllm_overlay.worker.adapters import find_adapters
from vllm_overlay.worker.eligibility import (
    allows_ragged_graphs,
    models_reasons_against_bursts,
)
from vllm_overlay.worker.frozen import StepFingerprint, forward_fingerprint
from vllm_overlay.worker.grammar.grammars import Grammars
from vllm_overlay.worker.graphs import forward
from vllm_overlay.worker.graphs.capture import GraphKeeper
from vllm_overlay.worker.graphs.step import StepGraphs
from vllm_overlay.worker.self_check.start_up import capture_and_check, check_prompts
from vllm_overlay.worker.splitting import Splitter
from vllm_overlay.worker.turn.calls import OpenTurn
from vllm_overlay.worker.turn.launches import LaunchQueue
from vllm_overlay.worker.turn.run import TurnRunner, VllmStep


class OverlayRunner(GPUModelRunner):
    """Joins turns, ragged graphs and micro-batch planning to vLLM's seams.

    Each is on only where the configuration allows, and the rest is vLLM's own code.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.vllm_config
        self._chooses_graphs = not why_config_keeps_vllms_graphs(config)
        self._splitter, self._keeper = Splitter(self), GraphKeeper(self)
        self._captured_forward: object = None

        self.capabilities = Capabilities(why_none=Reason.NO_FULL_GRAPHS)
        self.grammars: Grammars | None = None  # wherever bursts may be on
        if not why_config_is_stock(config):
            self.grammars = Grammars(config, self.req_states)
        executor = self.parallel_config.distributed_executor_backend
        self.launches = LaunchQueue(defers=executor == "uni")
        self.turns: TurnRunner | None = None  # once its graphs have passed their checks
        self._fingerprint: StepFingerprint | None = None
        self._open_turn: OpenTurn | None = None

    # The engine's calls

    @torch.inference_mode()
    def execute_model(
        self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any
    ) -> Any:
        turn, self._open_turn = scheduler_output, None
        if not isinstance(turn, Turn):
            return self._forward_as_vllm(turn, *args, **kwargs)
        assert self.turns is not None
        assert self.grammars is not None
        if not turn.plan.segments:
            self.launches.drain()
            return self.grammars.with_compiled(self._forward_as_vllm(turn))
        self._open_turn = OpenTurn(turn, self.turns, self.launches, self.grammars)
        return None

    @torch.inference_mode()
    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        if self._open_turn is None:
            return self._sample_as_vllm(grammar_output)
        return self._open_turn.sample(grammar_output)

    @torch.inference_mode()
    def finish_batch(self) -> Any:
        assert self._open_turn is not None
        return self._open_turn.finish()

    def launch_deferred_steps(self) -> None:
        self.launches.drain()

    def current_capabilities(self) -> Capabilities:
        """None are left while anything that the graphs hold has been replaced."""
        if self._fingerprint is None or not (
            self._has_new_forward() or self._fingerprint.has_changed()
        ):
            return self.capabilities
        return Capabilities(why_none=Reason.MODEL_CHANGED)

    def max_ragged_tokens(self) -> int:
        return forward.max_ragged_tokens(self)

    # vLLM's own step

    def _forward_as_vllm(self, step: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        if step.total_num_scheduled_tokens and self._has_new_forward():
            forward.stop_using_ragged_graphs(self)
            self._captured_forward = object()  # They are gone even if it is put back.
        return super().execute_model(step, *args, **kwargs)

    def _sample_as_vllm(self, grammar_output: GrammarOutput | None) -> Any:
        output: Any = super().sample_tokens(grammar_output)
        if self.ubatch_runner is not None and output is not None:
            output.model_runner_output.ubatch_outcome = self._splitter.outcome
        return output

    def _has_new_forward(self) -> bool:
        """Whether the model's `forward` was replaced or hooked since the capture."""
        captured = self._captured_forward
        return captured is not None and captured != forward_fingerprint(self)

    def update_states(self, scheduler_output: SchedulerOutput) -> None:
        super().update_states(scheduler_output)
        if self.grammars is not None:
            self.grammars.update_requests(scheduler_output)
        if self.turns is not None:
            self.turns.graphs.slots.add_requests(scheduler_output.scheduled_new_reqs)

    def apply_admission_writes(self) -> None:
        """Put off to `write_states`, so that a turn fuses most with its own write."""

    def write_states(self, scheduler_output: SchedulerOutput) -> None:
        if scheduler_output.scheduled_new_reqs:
            super().apply_admission_writes()
        super().write_states(scheduler_output)

    def may_split(self, *args: Any) -> bool:
        return self._splitter.may_split(*args)

    def prepare_inputs(
        self,
        scheduler_output: SchedulerOutput,
        batch_req_state: BatchReqState,
        batch_desc: forward.Shape,
        num_active_loras: int,
    ) -> InputBatch:
        batch = super().prepare_inputs(
            scheduler_output, batch_req_state, batch_desc, num_active_loras
        )
        if self._chooses_graphs and forward.is_ragged(batch_desc):
            # As at capture, so FlashAttention 3 plans for the kernel in the graph.
            batch.max_query_len = batch_desc.num_tokens
        return batch

    # Start-up and shutdown

    def supports_ragged_cudagraphs(self, support: AttentionCGSupport) -> bool:
        if self._chooses_graphs and support == AttentionCGSupport.UNIFORM_BATCH:
            support = AttentionCGSupport.ALWAYS  # The adapters decide.
        return super().supports_ragged_cudagraphs(support) and allows_ragged_graphs(
            self
        )

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if self.ubatch_runner is not None:
            self.ubatch_runner.plan_slices = self._splitter.plan_slices
        if self._chooses_graphs:
            forward.fit_ragged_graphs_to_backends(self)
            forward.size_drafters_graphs(self)

    @torch.inference_mode()
    def capture_model(self, *, profile_only: bool = False) -> int:
        mode = forward.manager_of(self).cudagraph_mode
        if has_ragged := mode == CUDAGraphMode.FULL_AND_RAGGED:
            forward.drop_graphs_that_do_not_fit(self)
        num_bytes = super().capture_model(profile_only=profile_only)
        self.kv_connector.set_disabled(True)  # It must not hear of made-up requests.
        if has_ragged and not profile_only:
            check_prompts(self)
            self._captured_forward = forward_fingerprint(self)
        if self.grammars is not None:
            free_before = torch.accelerator.get_memory_info()[0]
            self._capture_turns(self.grammars, check=not profile_only)
            torch.accelerator.empty_cache()
            num_bytes += max(free_before - torch.accelerator.get_memory_info()[0], 0)
        self.kv_connector.set_disabled(False)
        if profile_only or self.capabilities.why_none:
            self.turns = None
        elif self.turns is not None:
            self._fingerprint = StepFingerprint(self)
        if profile_only:  # vLLM's own graphs go too.
            self._keeper.release()
        return num_bytes

    def _capture_turns(self, grammars: Grammars, check: bool) -> None:
        if reasons := models_reasons_against_bursts(self, self.vllm_config):
            self.capabilities = Capabilities(why_none=reasons[0])
            return
        vllm = VllmStep(self._forward_as_vllm, self._sample_as_vllm)
        self.turns = TurnRunner(
            vllm, StepGraphs(self, find_adapters(self), self._keeper), grammars
        )
        self.capabilities = capture_and_check(self.turns, check)

    def shutdown(self) -> None:
        self.turns = self._fingerprint = self._open_turn = self._captured_forward = None
        self._keeper.release()
        if self.grammars is not None:
            self.grammars.shutdown()
        super().shutdown()
