"""Keeps the schedulers in step where each rank has its own: an external launcher."""

import torch
from vllm.distributed.parallel_state import get_tp_group

from vllm_overlay.plan import Capabilities
from vllm_overlay.reasons import Reason
from vllm_overlay.scheduler.planning import Pace


def agree(capabilities: Capabilities, pace: Pace) -> tuple[Capabilities, Pace]:
    """These are all that a rank's clock, or its trainer's code, has a say in.

    Every rank calls this once for each turn. The one whose host is slowest sets the
    pace, since the others wait for it.
    """
    group = get_tp_group()
    if group.world_size == 1:
        return capabilities, pace
    votes = torch.tensor([bool(capabilities.why_none), *pace], device="cpu")
    torch.distributed.all_reduce(votes, torch.distributed.ReduceOp.MAX, group.cpu_group)
    has_changed, *steps = votes.tolist()
    if has_changed:  # The ranks agreed on any other reason at start-up.
        capabilities = Capabilities(why_none=Reason.MODEL_CHANGED)
    return capabilities, Pace(*steps)
