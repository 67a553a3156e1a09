"""Paged attention in plain torch, on the Triton backend's metadata and cache.

Attention that is causal or not, and windowed or not, runs here.
The rest runs the real kernel, slowly.
"""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.triton_attn import (
    TritonAttentionBackend,
    TritonAttentionImpl,
    TritonAttentionMetadata,
)

from vllm_overlay.host.streams import kernel


@kernel
def write_cache(
    key: torch.Tensor,  # [num_tokens, num_kv_heads, head_size]
    value: torch.Tensor,  # [num_tokens, num_kv_heads, head_size]
    cache: torch.Tensor,  # [num_blocks, num_kv_heads, block_size, 2 * head_size]
    slots: torch.Tensor,  # [num_tokens], negative for no write
) -> None:
    tokens = torch.where(slots >= 0)[0]
    slots, block_size = slots[tokens], cache.shape[2]
    entries = torch.cat((key[tokens], value[tokens]), dim=-1)
    cache[slots // block_size, :, slots % block_size] = entries


@kernel
def attend(
    query: torch.Tensor,  # [num_tokens, num_heads, head_size]
    cache: torch.Tensor,  # [num_blocks, num_kv_heads, block_size, 2 * head_size]
    output: torch.Tensor,  # [num_tokens, num_heads, head_size]
    query_start_loc: torch.Tensor,  # [num_reqs + 1]
    seq_lens: torch.Tensor,  # [num_reqs]
    block_table: torch.Tensor,  # [num_reqs, max_num_blocks]
    max_seq_len: int,
    window: int,  # how far a query sees, or -1 for no limit
    scale: float,
    is_causal: bool = True,
) -> None:
    starts, block_size = query_start_loc.tolist(), cache.shape[2]
    for start, end, length, blocks in zip(
        starts, starts[1:], seq_lens.tolist(), block_table
    ):
        if length > max_seq_len:  # FlashAttention would silently skip the excess.
            raise RuntimeError(
                f"a sequence of {length} exceeds max_seq_len={max_seq_len}"
            )
        if start == end or length == 0:
            continue
        first_query = length - (end - start)
        first_key = 0 if window < 0 else max(first_query - window, 0)
        keys = torch.arange(first_key, length)
        entries = cache[blocks[keys // block_size], :, keys % block_size]
        key, value = entries.transpose(0, 1)[None].chunk(2, dim=-1)
        distance = torch.arange(first_query, length)[:, None] - keys
        reach = length if window < 0 else window
        visible = (distance >= (0 if is_causal else -reach)) & (distance <= reach)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            query[None, start:end].transpose(1, 2),
            key,
            value,
            visible,
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


class HostAttentionImpl(TritonAttentionImpl):
    @property
    def _is_plain(self) -> bool:
        return (
            self.attn_type == AttentionType.DECODER
            and self.kv_cache_dtype == "auto"
            and not self.logits_soft_cap
            and self.alibi_slopes is None
            and self.sinks is None
            and self.chunk_lookback == -1
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: TritonAttentionMetadata,
        output: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        meta = attn_metadata
        if not (
            self._is_plain
            and meta is not None
            and isinstance(meta.causal, bool)
            and meta.mm_prefix_range_tensor is None
            and meta.rswa_window is None
        ):
            return super().forward(
                layer, query, key, value, kv_cache, meta, output, *args, **kwargs
            )
        attend(
            query,
            kv_cache,
            output,
            meta.query_start_loc,
            meta.seq_lens,
            meta.block_table,
            meta.max_seq_len,
            self.sliding_window[0],
            self.scale,
            meta.causal,
        )
        return output

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self._is_plain:
            write_cache(key, value, kv_cache, slot_mapping)
        else:
            super().do_kv_cache_update(layer, key, value, kv_cache, slot_mapping)


class HostAttentionBackend(TritonAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[HostAttentionImpl]:
        return HostAttentionImpl
