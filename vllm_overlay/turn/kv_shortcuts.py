"""Skips the KV cache calls that cannot change anything.

vLLM makes two for each decoding request in each turn. Until the request reaches the end
of a block they do nothing, and take a third of the scheduler's time.
"""

from typing import Any, cast

from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request


def with_shortcuts(manager: KVCacheManager) -> KVCacheManager:
    """Only plain full attention has them: windows and partial hits work mid-block."""
    first, *others = manager.coordinator.single_type_managers
    is_plain = (
        type(first) is FullAttentionManager
        and first.block_size == manager.block_pool.hash_block_size
    )
    if others or not is_plain:
        return manager
    return cast(KVCacheManager, _Shortcuts(manager))


class _Shortcuts:
    def __init__(self, manager: KVCacheManager) -> None:
        self._manager = manager
        (self._group,) = manager.coordinator.single_type_managers
        self._block_size = self._group.block_size

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def allocate_slots(
        self, request: Request, num_new_tokens: int, **kwargs: Any
    ) -> KVCacheBlocks | None:
        if request.num_output_placeholders:  # It is decoding.
            num_slots = request.num_computed_tokens + num_new_tokens
            num_slots += kwargs["num_lookahead_tokens"]
            num_blocks = len(self._group.req_to_blocks[request.request_id])
            if num_slots <= num_blocks * self._block_size:
                return self._manager.empty_kv_cache_blocks
        return self._manager.allocate_slots(request, num_new_tokens, **kwargs)

    def cache_blocks(self, request: Request, num_computed_tokens: int) -> None:
        num_cached = self._group.num_cached_block.get(request.request_id, 0)
        if num_computed_tokens // self._block_size > num_cached:
            self._manager.cache_blocks(request, num_computed_tokens)
