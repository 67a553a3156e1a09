"""Multi-head latent attention (MLA), on Triton MLA's metadata and decode kernel.

Its compiled kernels, for prompts and for writing the cache, run in plain torch.
"""

from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadata
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.triton_mla import TritonMLABackend, TritonMLAImpl

from vllm_overlay.host.attention import write_cache


class HostMLAImpl(TritonMLAImpl):
    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,  # [num_tokens, kv_lora_rank]
        k_pe: torch.Tensor,  # [num_tokens, 1, qk_rope_head_dim]
        kv_cache: torch.Tensor,  # [num_blocks, block_size, the sum of the two]
        slot_mapping: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if kv_cache.numel():
            write_cache(kv_c_normed[:, None], k_pe, kv_cache[:, None], slot_mapping)

    def forward_mha(
        self,
        q: torch.Tensor,  # [num_tokens, num_heads, qk_head_dim]
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        cache: torch.Tensor,
        metadata: MLACommonMetadata,
        k_scale: torch.Tensor,
        output: torch.Tensor,  # [num_tokens, num_heads * v_head_dim]
        output_scale: torch.Tensor | None = None,
    ) -> None:
        """The new tokens are in the cache by now. No graph holds this."""
        prompts, block_size = metadata.prefill, cache.shape[1]
        assert prompts is not None
        starts, chunks = prompts.query_start_loc.tolist(), prompts.chunked_context
        contexts = chunks.context_lens_list if chunks else [0] * len(starts)
        for start, end, context, blocks in zip(
            starts, starts[1:], contexts, prompts.block_table
        ):
            keys = torch.arange(context + end - start)
            entries = cache[blocks[keys // block_size], keys % block_size]
            latent, rotary = entries.split(
                [self.kv_lora_rank, self.qk_rope_head_dim], dim=-1
            )
            heads = self.kv_b_proj(latent)[0].view(len(keys), self.num_heads, -1)
            key, value = heads.split([self.qk_nope_head_dim, self.v_head_dim], dim=-1)
            key = self._concat_k_nope_k_pe(key, rotary[:, None])
            attended = torch.nn.functional.scaled_dot_product_attention(
                q[start:end].transpose(0, 1),
                key.transpose(0, 1),
                value.transpose(0, 1),
                attn_mask=keys <= keys[context:, None],
                scale=self.scale,
            )
            output[start:end] = attended.transpose(0, 1).flatten(1)


class HostMLABackend(TritonMLABackend):
    @staticmethod
    def get_impl_cls() -> type[HostMLAImpl]:
        return HostMLAImpl


class HostMLAPrefill(MLAPrefillBackend):
    """vLLM requires one, though `HostMLAImpl` attends to prompts without it."""

    @staticmethod
    def get_name() -> str:
        return "HOST"

    def run_prefill_new_tokens(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_prefill_context_chunk(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError
