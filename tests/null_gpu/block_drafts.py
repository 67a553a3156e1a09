"""Stands in for the values of DFlash's context, whose KV no forward pass writes."""

import functools

from vllm.model_executor.models.qwen3_dflash import DFlashQwen3Model

from tests.null_gpu import forward


def install():
    store = DFlashQwen3Model.precompute_and_store_context_kv

    @functools.wraps(store)
    def hash_and_store(model, states, positions, *args):
        forward._later(forward._begin, positions, None, positions, states)
        store(model, states, positions, *args)

    DFlashQwen3Model.precompute_and_store_context_kv = hash_and_store
