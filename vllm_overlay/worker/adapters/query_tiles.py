"""Cuts a ragged batch into rows of one tile each, for FlashAttention 2's graphs.

Its grid is rows by tiles of the longest query, and a ragged graph must allow for both
at their largest. A tile that is a row of its own is the same work for the kernel, since
causal masks and windows count back from a row's end. The grid is then only rows.
"""

import dataclasses

import torch
from vllm.triton_utils import tl, triton
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.flash_attn import (
    FlashAttentionMetadata,
    FlashAttentionMetadataBuilder,
)

TILE_SIZE = 64  # The paged kernel's `kBlockM`, at every head size
_BLOCK_SIZE = 512


def max_tiles(num_rows: int, num_tokens: int) -> int:
    """A row's first token starts a tile, and so does each 64th after it."""
    return num_rows + (num_tokens - num_rows) // TILE_SIZE


@triton.jit(do_not_specialize=["num_rows"])
def _cut_kernel(
    row_starts_ptr,  # [num_rows + 1]
    row_seq_lens_ptr,  # [num_rows]
    row_pages_ptr,  # [num_rows, max_num_pages]
    row_pages_stride,
    tile_starts_ptr,  # [num_tiles + 1]
    tile_seq_lens_ptr,  # [num_tiles]
    tile_pages_ptr,  # [num_tiles, max_num_pages]
    tile_pages_stride,
    num_rows,
    PAGE_SIZE: tl.constexpr,
    MAX_ROWS: tl.constexpr,
    TILE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    tile, rows = tl.program_id(0), tl.arange(0, MAX_ROWS)
    is_row = rows < num_rows
    starts = tl.load(row_starts_ptr + rows, mask=is_row, other=0)
    ends = tl.load(row_starts_ptr + rows + 1, mask=is_row, other=0)
    counts = (ends - starts + TILE_SIZE - 1) // TILE_SIZE
    is_earlier = is_row & (tl.cumsum(counts, 0) <= tile)
    row = tl.sum(is_earlier.to(tl.int32), 0)
    index = tile - tl.sum(tl.where(is_earlier, counts, 0), 0)

    # A spare tile begins and ends where the batch ends, and sees no keys.
    row_end = tl.load(row_starts_ptr + tl.minimum(row + 1, num_rows))
    end = tl.minimum(tl.load(row_starts_ptr + row) + (index + 1) * TILE_SIZE, row_end)
    seq_len = tl.load(row_seq_lens_ptr + row, mask=row < num_rows, other=0)
    seq_len -= row_end - end
    tl.store(tile_starts_ptr + tile, 0, mask=tile == 0)
    tl.store(tile_starts_ptr + tile + 1, end)
    tl.store(tile_seq_lens_ptr + tile, seq_len)

    num_pages = (seq_len + PAGE_SIZE - 1) // PAGE_SIZE
    for first in range(0, num_pages, BLOCK_SIZE):
        columns = first + tl.arange(0, BLOCK_SIZE)
        is_seen = columns < num_pages
        pages = tl.load(row_pages_ptr + row * row_pages_stride + columns, mask=is_seen)
        tl.store(tile_pages_ptr + tile * tile_pages_stride + columns, pages, is_seen)


class Tiles:
    """The rows that a ragged graph's attention reads, at addresses that it can hold."""

    def __init__(
        self,
        max_rows: int,
        max_tokens: int,
        max_pages: int,
        page_size: int,
        device: torch.device,
    ) -> None:
        count = max_tiles(max_rows, max(max_tokens, max_rows))
        self._max_rows, self._page_size = max_rows, page_size
        self.starts, self.seq_lens, self.block_table = (
            torch.zeros(shape, dtype=torch.int32, device=device)
            for shape in ((count + 1,), (count,), (count, max_pages))
        )

    def cut(
        self,
        query_start_loc: torch.Tensor,  # [num_rows + 1]
        seq_lens: torch.Tensor,  # [num_rows]
        block_table: torch.Tensor,  # [num_rows, max_num_pages]
    ) -> None:
        """Every tile is written, so a graph with room for more rows is right too."""
        _cut_kernel[(len(self.seq_lens),)](
            query_start_loc,
            seq_lens,
            block_table,
            block_table.stride(0),
            self.starts,
            self.seq_lens,
            self.block_table,
            self.block_table.stride(0),
            len(seq_lens),
            PAGE_SIZE=self._page_size,
            MAX_ROWS=triton.next_power_of_2(self._max_rows),
            TILE_SIZE=TILE_SIZE,
            BLOCK_SIZE=_BLOCK_SIZE,
        )


class TilingBuilder(FlashAttentionMetadataBuilder):
    """Gives tiles to ragged graphs alone.

    Decode graphs keep their rows, and with them the kernel's swap of query heads and
    its KV splits. Eager passes keep theirs, so the self-check has vLLM's to compare.
    """

    def __init__(self, base: FlashAttentionMetadataBuilder, max_pages: int) -> None:
        config = base.vllm_config
        super().__init__(base.kv_cache_spec, base.layer_names, config, base.device)  # type: ignore[arg-type]
        max_rows = config.scheduler_config.max_num_seqs
        # A draft model's pass has one more token in each row.
        self._max_tokens = (self.max_cudagraph_size or 0) + max_rows
        self._tiles = Tiles(
            max_rows, self._max_tokens, max_pages, self.block_size, self.device
        )

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> FlashAttentionMetadata:
        rows = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if torch.cuda.is_current_stream_capturing():
            return self._as_tiles(rows) if _is_ragged(rows) else rows
        if rows.max_query_len > 1:  # A ragged graph may be about to replay.
            self._cut(rows)
        return rows

    def build_for_cudagraph_capture(
        self, common_attn_metadata: CommonAttentionMetadata
    ) -> FlashAttentionMetadata:
        rows = super().build(0, common_attn_metadata)
        if _is_ragged(rows):
            return self._as_tiles(rows)
        self._cut(rows)  # A dummy run that looks uniform may replay a ragged graph.
        return rows

    def _cut(self, rows: FlashAttentionMetadata) -> None:
        self._tiles.cut(rows.query_start_loc, rows.seq_lens, rows.block_table)

    def _as_tiles(self, rows: FlashAttentionMetadata) -> FlashAttentionMetadata:
        self._cut(rows)
        assert rows.num_actual_tokens <= self._max_tokens
        count = max_tiles(len(rows.seq_lens), rows.num_actual_tokens)
        return dataclasses.replace(
            rows,
            # Never 1, at which the kernel takes each row to hold exactly one token.
            max_query_len=min(rows.max_query_len, TILE_SIZE),
            query_start_loc=self._tiles.starts[: count + 1],
            seq_lens=self._tiles.seq_lens[:count],
            block_table=self._tiles.block_table[:count],
        )


def _is_ragged(rows: FlashAttentionMetadata) -> bool:
    """Of a graph's metadata. A mask that is not causal would differ in tiles."""
    is_uniform = rows.max_query_len * len(rows.seq_lens) == rows.num_actual_tokens
    return rows.causal is True and not is_uniform
