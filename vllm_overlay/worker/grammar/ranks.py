"""How the ranks tell each other what only one of them may have seen."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from vllm.distributed.parallel_state import get_tp_group


def from_all_ranks[Item](items: list[Item]) -> Sequence[Item]:
    """Every rank must call this at the same point. It does not wait for the device."""
    group = get_tp_group()
    if group.world_size == 1:
        return items
    # There are seldom any, and finding that out takes one small message.
    total = torch.tensor([len(items)], device="cpu")
    dist.all_reduce(total, group=group.cpu_group)
    if not total.item():
        return ()
    by_rank: list[list[Item]] = [[]] * group.world_size
    dist.all_gather_object(by_rank, items, group=group.cpu_group)
    return [item for found in by_rank for item in found]
