"""Hands each attention backend's metadata to the hash in `forward.py`.

A decode is read from what its kernel gets. Where a backend plans prompts on the host,
they never run from a FULL graph, and are read from what its builder got.
"""

import sys

from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from tests.null_gpu.forward import after, attend, schedule, write

BACKENDS = "vllm.v1.attention.backends"


def _flash_attention(module):
    after(module, "get_scheduler_metadata")(schedule)
    _paged(module.FlashAttentionImpl)


def _triton_attention(module):
    _paged(module.TritonAttentionImpl)


def _paged(impl_class):
    _watch_writes(impl_class)

    @after(impl_class, "forward")
    def forward(_, impl, layer, query, key, value, cache, meta, *args, **kwargs):
        if meta is not None:
            rows = meta.query_start_loc, meta.seq_lens, meta.block_table
            limits = meta.max_query_len, meta.max_seq_len
            plan = getattr(meta, "scheduler_metadata", None)
            attend(cache, *rows, limits, impl.sliding_window[0], plan)


def _watch_writes(impl_class):
    @after(impl_class, "do_kv_cache_update")
    def update(_, impl, layer, key, value, kv_cache, slot_mapping):
        write(kv_cache, slot_mapping)


def _latent_attention(module):
    _keep_the_batch(module.MLACommonMetadataBuilder)

    @after(module.MLACommonImpl, "do_kv_cache_update")
    def update(_, impl, latent, rotary, cache, slots, *args):
        if cache.numel():
            write(cache[:, None], slots)

    @after(module.MLAAttention, "forward_impl")
    def forward(_, layer, query, latent, rotary, cache, meta, *args, **kwargs):
        if meta is None:
            return
        if rows := meta.decode:
            # Triton's kernel takes the same number of tokens from each row.
            width = meta.num_decode_tokens // meta.num_decodes
            starts = getattr(rows, "query_start_loc", width)
            limits = getattr(rows, "max_query_len", width), meta.max_seq_len
            plan = getattr(rows, "scheduler_metadata", None)
            tensors = starts, rows.seq_lens, rows.block_table
            attend(cache[:, None], *tensors, limits, schedule=plan)
        _attend_to_prompts(cache[:, None], meta, window=-1)


def _flash_attention_mla(module):
    after(module, "get_scheduler_metadata")(schedule)


def _flashinfer(module):
    _keep_the_batch(module.FlashInferMetadataBuilder)
    _watch_writes(module.FlashInferImpl)

    @after(module.FlashInferImpl, "forward")
    def forward(_, impl, layer, query, key, value, cache, meta, *args, **kwargs):
        if meta is None:
            return
        if rows := meta.decode:
            width, starts = rows.q_len_per_req, rows.q_cu_seq_lens
            tensors = width if starts is None else starts, rows.seq_lens
            limits = width, rows.max_seq_len
            attend(cache, *tensors, rows.block_tables, limits, impl.window_left)
        _attend_to_prompts(cache, meta, impl.window_left)


def _keep_the_batch(builder_class):
    @after(builder_class, "build")
    def build(meta, builder, common_prefix_len, common_attn_metadata, *args, **kwargs):
        meta.batch = common_attn_metadata


def _attend_to_prompts(cache, meta, window):
    if meta.prefill:
        batch = meta.batch
        rows = batch.query_start_loc, batch.seq_lens, batch.block_table_tensor
        limits = batch.max_query_len, batch.max_seq_len
        attend(cache, *(each[meta.num_decodes :] for each in rows), limits, window)


def _without_flashinfers_kernels(module):
    """FlashInfer would download these, or compile them for minutes."""

    def nothing(*args, **kwargs):
        pass

    def plan(wrapper, *, causal, sm_scale, window_left, logits_soft_cap, **kwargs):
        wrapper._causal, wrapper._sm_scale = causal, sm_scale
        wrapper._window_left = window_left
        wrapper._logits_soft_cap = logits_soft_cap or 0.0

    module.trtllm_batch_decode_with_kv_cache = nothing
    module.trtllm_batch_context_with_kv_cache = nothing
    module.flashinfer_xqa_batch_decode_with_kv_cache = nothing
    module.BatchPrefillWithPagedKVCacheWrapper.plan = plan
    module.BatchPrefillWithPagedKVCacheWrapper.run = nothing


def install(has_values):
    """Each waits until a model has imported its module, since some are slow to."""
    waiting = [(f"{BACKENDS}.flashinfer", _without_flashinfers_kernels)]
    if has_values:
        waiting += [
            (f"{BACKENDS}.flash_attn", _flash_attention),
            (f"{BACKENDS}.triton_attn", _triton_attention),
            (f"{BACKENDS}.flashinfer", _flashinfer),
            (f"{BACKENDS}.mla.flashattn_mla", _flash_attention_mla),
            ("vllm.model_executor.layers.attention.mla_attention", _latent_attention),
        ]

    @after(BaseModelLoader, "load_model")
    def watch(*args, **kwargs):
        for name, hook in [each for each in waiting if each[0] in sys.modules]:
            waiting.remove((name, hook))
            hook(sys.modules[name])
