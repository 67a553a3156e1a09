"""Allocates KV for a turn's later steps."""

import math
from collections.abc import Iterable

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

BlockIds = tuple[list[int], ...]  # by KV cache group


class SlotReserver:
    """Runs after the first step is placed, so it preempts and delays no request."""

    def __init__(
        self, manager: KVCacheManager, decode_len: int, lookahead: int
    ) -> None:
        groups = manager.coordinator.single_type_managers
        self._manager, self._num_groups = manager, len(groups)
        self._block_unit = math.gcd(*(group.block_size for group in groups))
        self._decode_len, self._lookahead = decode_len, lookahead

    def reserve(
        self,
        step: SchedulerOutput,
        wanted: Iterable[tuple[Request, int]],
        limit: int,
        num_running: int,
    ) -> int:
        """Adds the new blocks to `step`. Returns `limit`, or less if they ran short."""
        length, lookahead, unit = self._decode_len, self._lookahead, self._block_unit
        # Slots for drafts may go unused, so they leave each request its next block.
        spare_blocks = num_running * self._num_groups if length > 1 else 0
        new_block_ids = {}
        for request, steps in wanted:
            free_steps = -(request.num_computed_tokens + lookahead) % unit // length
            if steps > free_steps and limit > free_steps:
                blocks = self._manager.allocate_slots(
                    request,
                    min(steps, limit) * length,
                    num_lookahead_tokens=lookahead,
                    reserved_blocks=spare_blocks,
                )
                if blocks is None:
                    limit = free_steps
                else:
                    new_block_ids[request.request_id] = blocks.get_block_ids()
        if new_block_ids:
            _add_blocks(step, new_block_ids)
        return limit


def _add_blocks(step: SchedulerOutput, new_block_ids: dict[str, BlockIds]) -> None:
    for new in step.scheduled_new_reqs:
        if more := new_block_ids.get(new.req_id):
            new.block_ids = _joined(new.block_ids, more)
    cached = step.scheduled_cached_reqs
    for index, more in enumerate(map(new_block_ids.get, cached.req_ids)):
        if more:
            cached.new_block_ids[index] = _joined(cached.new_block_ids[index], more)


def _joined(block_ids: BlockIds | None, more: BlockIds) -> BlockIds:
    return tuple(map(list.__add__, block_ids, more)) if block_ids else more
