"""Stands in for the values of a Gated DeltaNet layer, as forward.py does for attention.

A state holds the hash of the last token that passed through it, and each token mixes
in the state that the layer's metadata has it read.
"""

from itertools import pairwise

from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
    QwenGatedDeltaNetAttention,
)

from tests.null_gpu.forward import (
    _as_vectors,
    _first_bytes,
    _later,
    _mixed,
    _pass,
    after,
)


def _recur(
    states,  # [num_blocks, num_heads, value_size, key_size]
    blocks,  # [num_rows], or [num_rows, 1 + num_drafts]
    starts,  # [num_rows + 1]
    tokens,  # where the rows' tokens are in the batch, if not in order
    num_accepted=None,  # [num_rows]
    has_state=None,  # [num_rows]
    checkpoint_offsets=None,  # [num_rows]
    checkpoint_blocks=None,  # [num_rows]
):
    hashes = _pass.hashes
    for row, (start, end) in enumerate(pairwise(starts.tolist())):
        own = blocks[row].view(-1).tolist()
        block = own[0 if num_accepted is None else num_accepted[row] - 1]
        if not block:  # The real kernels skip the null block.
            continue
        if has_state is not None and not has_state[row]:
            states[block] = 0
        for offset in range(end - start):
            token = start + offset if tokens is None else int(tokens[start + offset])
            state = _first_bytes(states[block, 0, :1, :8])
            hashes[token : token + 1] = mixed = _mixed(hashes[[token]], state)
            block = own[min(offset, len(own) - 1)]
            states[block] = _as_vectors(mixed, states.shape[3])
            if checkpoint_offsets is not None and checkpoint_offsets[row] == offset + 1:
                states[checkpoint_blocks[row]] = states[block]


def _run_layer(_, layer, *args, **kwargs):
    meta = (get_forward_context().attn_metadata or {}).get(layer.prefix)
    if meta is None:
        return
    states, is_mixed = layer.kv_cache[1], meta.num_spec_decodes and meta.num_prefills
    if num_rows := meta.num_spec_decodes:
        starts = meta.spec_query_start_loc[: num_rows + 1]
        tokens = meta.spec_token_indx if is_mixed else None
        blocks, num_accepted = meta.spec_state_indices_tensor, meta.num_accepted_tokens
        _later(_recur, states, blocks, starts, tokens, num_accepted)
    if num_rows := meta.num_decodes + meta.num_prefills:
        starts = meta.non_spec_query_start_loc[: num_rows + 1]
        tokens = meta.non_spec_token_indx if is_mixed else None
        rest = [None, meta.has_initial_state]
        if saved := meta.checkpoint:
            rest += saved.checkpoint_offsets, saved.state_indices
        _later(
            _recur, states, meta.non_spec_state_indices_tensor, starts, tokens, *rest
        )


def install():
    warm_up = QwenGatedDeltaNetAttention._warmup_prefill_kernels

    def warm_up_unless_triton(layer, *args, **kwargs):
        """Triton's sizes a tensor by lengths from the device, garbage here."""
        if layer.gdn_prefill_backend != "triton":
            warm_up(layer, *args, **kwargs)

    QwenGatedDeltaNetAttention._warmup_prefill_kernels = warm_up_unless_triton
    for name in "_forward_core", "_forward_core_decode_spec_fused_norm":
        after(QwenGatedDeltaNetAttention, name)(_run_layer)
