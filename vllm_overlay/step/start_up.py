"""Captures the step's graphs, and turns off any kind that fails its check."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.distributed.parallel_state import graph_capture
from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture

from vllm_overlay.draft.self_check import check_drafter
from vllm_overlay.errors import OverlayError
from vllm_overlay.log import logger
from vllm_overlay.settings import read_settings
from vllm_overlay.step.graphed import GraphedStep
from vllm_overlay.step.kinds import Capabilities, all_kinds
from vllm_overlay.step.self_check import check_prepare, check_sampling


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
    with (
        freeze_gc_for_cudagraph_capture(),
        graph_capture(runner.device, step.manager.capture_stream),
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
        len(step.shapes), runner.max_ragged_tokens(), tuple(kinds), failed
    )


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
