"""Captures the step's graphs, and turns off any kind that fails its check."""

import contextlib
import gc
from collections.abc import Iterator

import torch
from vllm.distributed.parallel_state import graph_capture

from vllm_overlay.self_check.compare import tolerance_for
from vllm_overlay.self_check.drafter import check_drafter
from vllm_overlay.self_check.forward import measure_rounding
from vllm_overlay.self_check.step import check_prepare, check_sampling
from vllm_overlay.self_check.turn import check_turn
from vllm_overlay.self_check.verdict import passes
from vllm_overlay.step.graphed import GraphedStep
from vllm_overlay.step.kinds import Capabilities, SamplerKind, all_kinds

_PREPARING, _DRAFTING = "input preparation", "drafting"


def capture_and_check(step: GraphedStep, check: bool) -> Capabilities:
    runner = step.runner
    if not step.shapes:
        return Capabilities(why_none="no_full_graphs")
    if not check:  # Only memory is measured, and the largest graphs decide that.
        step.shapes, step.ragged_shapes = step.shapes[-1:], []
    limit = runner.model_config.max_logprobs
    wanted = all_kinds(
        runner.vocab_size if limit < 0 else min(limit, runner.vocab_size),
        has_drafts=step.drafter is not None,
    )
    with _no_gc(), graph_capture(runner.device, step.capture_stream):
        kinds = _capture(step, wanted)
    # Only now are the graphs' all-reduce buffers registered.
    if check and kinds:
        kinds = _check(step, kinds)
    if not kinds:
        return Capabilities(why_none="self_check")
    failed = tuple(kind for kind in wanted if kind not in kinds)
    return Capabilities(
        len(step.shapes), runner.max_ragged_tokens(), tuple(kinds), failed
    )


@contextlib.contextmanager
def _no_gc() -> Iterator[None]:
    """A finalizer can spoil a capture. vLLM has just collected, and that is slow."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()
        yield


def _capture(step: GraphedStep, kinds: list[SamplerKind]) -> list[SamplerKind]:
    """Ranks agree after each shape, because the next one's warm-up is collective."""
    shapes = step.all_shapes()
    if not all(passes(_PREPARING, step.capture_prepare, shape) for shape in shapes):
        return []
    if (drafter := step.drafter) and not all(
        passes(_DRAFTING, drafter.capture, shape) for shape in shapes
    ):
        return []
    return [kind for kind in kinds if passes(kind, step.capture_sampling, kind)]


def _check(step: GraphedStep, kinds: list[SamplerKind]) -> list[SamplerKind]:
    """The parts come first, since a fault in one of them has the clearer message."""
    if not all(passes(_PREPARING, check_prepare, step, flag) for flag in (False, True)):
        return []
    if step.drafter and not passes(_DRAFTING, check_drafter, step):
        return []
    kinds = [kind for kind in kinds if passes(kind, check_sampling, step, kind)]
    return (
        kinds if kinds and passes("a whole turn", _check_turn, step, kinds[0]) else []
    )


def _check_turn(step: GraphedStep, kind: SamplerKind) -> None:
    noise = float(measure_rounding(step.runner, step.max_step_tokens).median())
    check_turn(step, kind, tolerance_for(step.runner.dtype == torch.float32, noise))
