"""Runs one part of the start-up on every rank, and has all agree on how it went."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from vllm.distributed.parallel_state import get_tp_group

from vllm_overlay.errors import OverlayError
from vllm_overlay.log import logger
from vllm_overlay.settings import read_settings

# How long a rank that failed waits for the others, which may be compiling.
_PATIENCE = timedelta(minutes=5)


def passes(graph_name: object, action: Callable[..., object], *args: Any) -> bool:
    """`action` must make all its collective calls before it judges any result."""
    message = f"vllm-overlay: the graph for {graph_name} failed its self-check"
    error = None
    try:
        action(*args)
        # A collective that another rank left out must hold this one back from voting.
        torch.accelerator.synchronize()
    except Exception as caught:
        error = caught
    if not _any_rank_failed(error, message):
        return True
    if read_settings().strict:
        cause = error or "another rank's failed"
        raise OverlayError(f"{message}, and VLLM_OVERLAY=strict: {cause}") from error
    where = "" if error else " on another rank"
    logger.error(
        "%s%s. vLLM's own path takes its place.", message, where, exc_info=error
    )
    return False


def _any_rank_failed(error: Exception | None, message: str) -> bool:
    group = get_tp_group()
    if group.world_size == 1:
        return error is not None
    failures = torch.tensor([error is not None], dtype=torch.int32, device="cpu")
    vote = torch.distributed.all_reduce(failures, group=group.cpu_group, async_op=True)
    try:
        vote.wait(_PATIENCE) if error else vote.wait()
    except RuntimeError:
        raise OverlayError(
            f"{message} in the middle of a step, and the other ranks still wait for "
            f"this one. Start again, or set VLLM_OVERLAY=0. The cause: {error}"
        ) from error
    return bool(failures)
