"""The host platform's non-causal attention, beside the kernel that it stands in for."""

import pytest
import torch

from tests.conftest import HAS_GPU


def _attend_both_ways(llm, window):
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention

    from vllm_overlay.host.attention import attend

    torch.manual_seed(0)
    query, cache = torch.randn(9, 1, 32), torch.randn(4, 1, 16, 64)
    starts, seq_lens, blocks = (
        torch.tensor(values, dtype=torch.int32)
        for values in ([0, 6, 9], [21, 3], [[1, 2], [3, 0]])
    )
    found, expected = torch.empty_like(query), torch.empty_like(query)
    attend(query, cache, found, starts, seq_lens, blocks, 21, window, 0.2, False)
    key, value = cache.transpose(1, 2).chunk(2, dim=-1)
    unified_attention(
        *(query, key, value, expected, starts, 6, seq_lens, 21, 0.2),
        causal=False,
        window_size=(window, min(window, 0)),
        block_table=blocks,
        softcap=0,
        **dict.fromkeys(["q_descale", "k_descale", "v_descale"]),
    )
    return float((found - expected).abs().max())


@pytest.mark.skipif(HAS_GPU, reason="only the host platform has a stand-in")
@pytest.mark.parametrize("window", [-1, 7])  # The kernel needs one as wide as a block.
def test_it_gives_the_triton_kernels_values(stock, window):
    assert stock.call(_attend_both_ways, window) < 1e-4
