"""Allocates KV for a turn's later steps."""

import math
from collections.abc import Iterable, Iterator

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import (
    DFlashSlidingWindowManager,
    MambaManager,
)
from vllm.v1.request import Request

BlockIds = tuple[list[int], ...]  # by KV cache group


class SlotReserver:
    """Runs after the first step is placed, so it preempts and delays no request."""

    def __init__(
        self, manager: KVCacheManager, decode_len: int, lookahead: int
    ) -> None:
        groups = manager.coordinator.single_type_managers
        self._manager, self._num_groups = manager, len(groups)
        recurrent = [group for group in groups if isinstance(group, MambaManager)]
        self._block_unit = math.gcd(
            *(group.block_size for group in groups if group not in recurrent)
        )
        # With prefix caching a recurrent state moves to a new block at each multiple of
        # this. Without it, the state keeps the blocks that it began with.
        self._state_unit = math.gcd(
            *(group.block_size for group in recurrent if group.prefix_caching)
        )
        # One call gives a drafter's sliding window blocks for only its last tokens.
        self._max_steps = [
            group.tail_tokens // decode_len
            for group in groups
            if isinstance(group, DFlashSlidingWindowManager)
        ]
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
        limit = min([limit, *self._max_steps])
        if state_unit := self._state_unit:
            # One call allocates only the last state block that it reaches.
            limit = min(limit, state_unit // length)
        # Slots for drafts may go unused, so they leave each request its next block.
        spare_blocks = num_running * self._num_groups if length > 1 else 0
        new_block_ids, pool = {}, self._manager.block_pool
        borrowed = [pool.blocks[block_id] for block_id in _freed_but_in_use(step)]
        pool.touch(borrowed)
        for request, steps in wanted:
            num_free = -(request.num_computed_tokens + lookahead) % unit
            if state_unit:  # A state gets no block for the lookahead.
                num_free = min(num_free, -request.num_computed_tokens % state_unit)
            free_steps = num_free // length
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
        pool.free_blocks(borrowed)
        if new_block_ids:
            _add_blocks(step, new_block_ids)
        return limit


def _freed_but_in_use(step: SchedulerOutput) -> Iterator[int]:
    """vLLM frees these at once, since it next allocates for a later step.

    A block of the same turn would be zeroed before the step has used it.
    """
    for copy in step.kv_cache_block_copies or ():
        yield from (copy.src_block_id, copy.dst_block_id)
    for checkpoints in (step.mamba_prefill_checkpoints or {}).values():
        yield from (block_id for _, block_id in checkpoints.values())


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
