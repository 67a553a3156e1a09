"""Captures the step's graphs, and turns off any kind that fails its check."""

import contextlib
import gc
from collections.abc import Iterator

import torch
from vllm.distributed.parallel_state import graph_capture
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.plan import Capabilities, SamplerKind
from vllm_overlay.reasons import Reason
from vllm_overlay.worker.graphs.forward import (
    max_ragged_tokens,
    stop_using_ragged_graphs,
)
from vllm_overlay.worker.graphs.sample import all_kinds
from vllm_overlay.worker.graphs.step import StepGraphs
from vllm_overlay.worker.self_check.compare import tolerance_for
from vllm_overlay.worker.self_check.drafter import check_drafter
from vllm_overlay.worker.self_check.forward import check_ragged_graph, measure_rounding
from vllm_overlay.worker.self_check.lora import made_up_loras
from vllm_overlay.worker.self_check.media import check_positions
from vllm_overlay.worker.self_check.parts import check_prepare, check_sampling
from vllm_overlay.worker.self_check.turn import check_turn
from vllm_overlay.worker.self_check.verdict import passes
from vllm_overlay.worker.turn.run import TurnRunner

_PREPARING, _DRAFTING, _TURN = "input preparation", "drafting", "a whole turn"


def check_prompts(runner: GPUModelRunner) -> None:
    """vLLM's own path replays ragged graphs too, so this runs without bursts too."""
    max_tokens = max_ragged_tokens(runner)
    if max_tokens and not passes("prompts", check_ragged_graph, runner, max_tokens):
        stop_using_ragged_graphs(runner)


def capture_and_check(turns: TurnRunner, check: bool) -> Capabilities:
    graphs, runner = turns.graphs, turns.graphs.runner
    if not graphs.shapes:
        return Capabilities(why_none=Reason.NO_FULL_GRAPHS)
    if not check:  # Only memory is measured, and the largest graphs decide that.
        graphs.shapes, graphs.ragged_shapes = graphs.shapes[-1:], []
    limit = runner.model_config.max_logprobs
    wanted = all_kinds(
        runner.vocab_size if limit < 0 else min(limit, runner.vocab_size),
        has_drafts=graphs.drafter is not None,
    )
    with _no_gc(), graph_capture(runner.device, graphs.capture_stream):
        kinds = _capture(graphs, wanted)
    # Only now are the graphs' all-reduce buffers registered.
    if check and kinds:
        with made_up_loras(graphs.lora):
            kinds = _check(turns, kinds)
        # A batch with no LoRA in it has forward graphs of its own.
        if kinds and graphs.lora and not passes(_TURN, _check_turn, turns, kinds[0]):
            kinds = []
    if not kinds:
        return Capabilities(why_none=Reason.SELF_CHECK)
    failed = tuple(kind for kind in wanted if kind not in kinds)
    return Capabilities(
        len(graphs.shapes), max_ragged_tokens(runner), tuple(kinds), failed
    )


@contextlib.contextmanager
def _no_gc() -> Iterator[None]:
    """A finalizer can spoil a capture. vLLM has just collected, and that is slow."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        yield


def _capture(graphs: StepGraphs, kinds: list[SamplerKind]) -> list[SamplerKind]:
    """Ranks agree after each shape, because the next one's warm-up is collective."""
    shapes = graphs.all_shapes()
    if not all(passes(_PREPARING, graphs.capture_prepare, shape) for shape in shapes):
        return []
    if (drafter := graphs.drafter) and not all(
        passes(_DRAFTING, drafter.capture, shape) for shape in shapes
    ):
        return []
    return [kind for kind in kinds if passes(kind, graphs.capture_sampling, kind)]


def _check(turns: TurnRunner, kinds: list[SamplerKind]) -> list[SamplerKind]:
    """The parts come first, since a fault in one of them has the clearer message."""
    graphs = turns.graphs
    if not all(
        passes(_PREPARING, check_prepare, graphs, kinds[0], flag)
        for flag in (False, True)
    ):
        return []
    if not passes(_PREPARING, check_positions, graphs, kinds[0]):
        return []
    if graphs.drafter and not passes(_DRAFTING, check_drafter, graphs, kinds[0]):
        return []
    kinds = [kind for kind in kinds if passes(kind, check_sampling, graphs, kind)]
    return kinds if kinds and passes(_TURN, _check_turn, turns, kinds[0]) else []


def _check_turn(turns: TurnRunner, kind: SamplerKind) -> None:
    graphs = turns.graphs
    noise = float(measure_rounding(graphs.runner, graphs.max_step_tokens).median())
    check_turn(turns, kind, tolerance_for(graphs.runner.dtype == torch.float32, noise))
