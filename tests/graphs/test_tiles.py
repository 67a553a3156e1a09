"""FlashAttention 2's ragged graphs read a batch as rows of one tile each."""

import random

import pytest
import torch

from tests.support.engine import runner_of

MAX_ROWS, MAX_TOKENS, PAGE_SIZE, MAX_PAGES = 6, 400, 16, 32
HEADS, KV_HEADS, HEAD_SIZE = 4, 2, 64
# Each is the query's length in each row. A row of none is padding.
BATCHES = [
    [1, 1, 129, 64, 0, 0],
    [400, 0, 0, 0, 0, 0],
    [65, 65, 65, 65, 65, 65],  # as many tiles as there can be
    [1, 0, 63],
    *(random.Random(seed).choices([1, 4, 63, 64, 65, 128], k=3) for seed in range(4)),
]


def _in_plain_torch(query, cache, rows, max_query_len, window):
    from vllm_overlay.host.attention import attend

    output = torch.zeros_like(query)
    attend(query, cache, output, *rows, MAX_PAGES * PAGE_SIZE, window, 0.1)
    return output


def _in_flash_attention_2(query, cache, rows, max_query_len, window):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    output, (starts, seq_lens, block_table) = torch.zeros_like(query), rows
    flash_attn_varlen_func(
        query,
        *cache.transpose(1, 2).chunk(2, dim=-1),
        max_query_len,
        starts,
        MAX_PAGES * PAGE_SIZE,
        seqused_k=seq_lens,
        block_table=block_table,
        causal=True,
        window_size=[window, 0 if window >= 0 else -1],
        out=output,
        fa_version=2,
    )
    return output


def _largest_differences(llm, attend):
    from vllm_overlay.worker.adapters.query_tiles import TILE_SIZE, Tiles, max_tiles

    runner, differences = runner_of(llm), []
    numbers = dict(device=runner.device, dtype=runner.dtype)
    torch.manual_seed(0)
    pages = MAX_ROWS * MAX_PAGES
    cache = torch.randn(pages, KV_HEADS, PAGE_SIZE, 2 * HEAD_SIZE, **numbers)
    query = torch.randn(MAX_TOKENS, HEADS, HEAD_SIZE, **numbers)
    tiles = Tiles(MAX_ROWS, MAX_TOKENS, MAX_PAGES, PAGE_SIZE, runner.device)
    for batch in BATCHES:  # Each finds the last one's tiles in the buffers.
        lens = torch.tensor(batch)
        rows = [
            torch.tensor([0, *batch]).cumsum(0),
            (lens + torch.randint(100, lens.shape)) * (lens > 0),
            torch.randperm(pages).view(MAX_ROWS, -1)[: len(batch)],
        ]
        rows = [tensor.int().to(runner.device) for tensor in rows]
        tiles.cut(*rows)
        count = max_tiles(len(batch), sum(batch))
        cut = (
            tiles.starts[: count + 1],
            tiles.seq_lens[:count],
            tiles.block_table[:count],
        )
        assert tiles.starts.diff().max() <= TILE_SIZE
        assert tiles.starts.diff().count_nonzero() == (-(-lens // TILE_SIZE)).sum()
        for window in -1, 20:
            found = attend(query, cache, cut, TILE_SIZE, window)
            expected = attend(query, cache, rows, max(batch), window)
            differences.append(float((found - expected).abs().max()))
    return differences


@pytest.mark.parametrize(
    "attend",
    [_in_plain_torch, pytest.param(_in_flash_attention_2, marks=pytest.mark.cuda)],
)
def test_attention_over_tiles_is_attention_over_rows(stock, attend):
    assert max(stock.call(_largest_differences, attend)) < 0.02  # bfloat16
