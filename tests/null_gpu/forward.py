"""Stands in for the values of a forward pass.

Each token carries a hash of its inputs. An attention layer writes the hash to the KV
cache, and mixes in all that the token sees there. So the hidden states mean nothing,
but two paths agree on them only if they gave the real kernels the same metadata.
`backends.py` finds that metadata for each backend.
"""

import functools
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from tests.null_gpu.driver import enqueue, on_cpu
from vllm_overlay.host.memory import tensors_in

NUM_VECTORS = 4093
_pass = SimpleNamespace(hashes=None)  # [num_tokens], in the pass that is running


@functools.cache
def _vectors(width):
    return torch.randn(NUM_VECTORS, width, generator=torch.Generator().manual_seed(0))


def _as_vectors(hashes, width):
    return _vectors(width)[(hashes % NUM_VECTORS).astype(np.int64)]


def _mixed(hashes, more):
    hashes = (hashes ^ more.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    return hashes ^ hashes >> np.uint64(29)


def _first_bytes(rows):
    return (
        rows.contiguous().view(torch.uint8)[:, :8].numpy().copy().view(np.uint64)[:, 0]
    )


def _begin(input_ids, inputs_embeds, positions, hidden_states):
    # A multimodal drafter gets both, and embeds inside its pass, which has no values.
    inputs = _first_bytes(inputs_embeds) if input_ids is None else input_ids.numpy()
    hashes = _mixed(np.uint64(1), inputs)
    for axis in np.atleast_2d(positions.numpy()):  # M-RoPE has three.
        hashes = _mixed(hashes, axis)
    if hidden_states is not None:  # An EAGLE head's, rounded past any summing order.
        signs = (hidden_states[:, :8] > 0).to(torch.uint8)
        hashes = _mixed(hashes, _first_bytes(signs))
    _pass.hashes = hashes


def _write(cache, slots):  # [num_blocks, num_heads, block_size, 2 * head_size]
    (tokens,) = np.nonzero(slots.numpy()[: len(_pass.hashes)] >= 0)
    entries = _as_vectors(_pass.hashes[tokens], cache.shape[3])
    if cache.element_size() == 1:
        entries, cache = (
            entries.to(torch.float8_e4m3fn).view(torch.uint8),
            cache.view(torch.uint8),
        )
    slots, size = slots[tokens], cache.shape[2]
    cache[slots // size, :, slots % size] = entries[:, None].to(cache.dtype)


def _schedule_of(query_start_loc, seq_lens):
    return (
        zlib.crc32(query_start_loc.numpy().tobytes() + seq_lens.numpy().tobytes()) >> 1
    )


def _attend(cache, starts, seq_lens, block_table, schedule, limits, window):
    hashes, size = _pass.hashes, cache.shape[2]
    if len(block_table) != len(seq_lens):
        raise RuntimeError("The block table is for another number of requests.")
    is_stale = schedule is not None and schedule[0] != _schedule_of(starts, seq_lens)
    if isinstance(starts, int):  # Each row has that many tokens.
        starts = starts * torch.arange(len(seq_lens) + 1)
    starts = starts.tolist()
    for start, end, length, blocks in zip(
        starts, starts[1:], seq_lens.tolist(), block_table
    ):
        if not 0 < end - start <= length or end > len(hashes):
            continue
        keys = torch.arange(length)
        entries = _first_bytes(cache[blocks[keys // size], 0, keys % size, :8])
        sums = np.cumsum([np.uint64(0), *_mixed(entries, keys.numpy())])
        ends = np.arange(length - (end - start), length) + 1
        seen = sums[ends] - sums[np.maximum(ends - 1 - window, 0) * (window >= 0)]
        is_wrong = is_stale or end - start > limits[0] or length > limits[1]
        hashes[start:end] = _mixed(hashes[start:end], seen + np.uint64(is_wrong))


def _end(outputs):
    for output in outputs:
        output.copy_(_as_vectors(_pass.hashes, output.shape[1]))


def _later(function, *args):
    enqueue(functools.partial(function, *map(on_cpu, args)))


def write(cache, slots):
    _later(_write, cache, slots)


def attend(cache, starts, seq_lens, block_table, limits, window=-1, schedule=None):
    """`limits` are the longest query and sequence that the kernel was told of."""
    _later(_attend, cache, starts, seq_lens, block_table, schedule, limits, window)


def schedule(result, *, cu_seqlens_q, cache_seqlens, **kwargs):
    """FlashAttention 3's, which must be for the lengths that its kernel then gets."""

    def fill(result, *lengths):
        result.fill_(_schedule_of(*lengths))

    _later(fill, result, cu_seqlens_q, cache_seqlens)


def after(owner, name):
    """The real method runs first, and its result is passed on."""

    def decorate(addition):
        real = getattr(owner, name)

        @functools.wraps(real)
        def both(*args, **kwargs):
            addition(result := real(*args, **kwargs), *args, **kwargs)
            return result

        setattr(owner, name, both)

    return decorate


def install():
    @after(BaseModelLoader, "load_model")
    def hook(model, *args, **kwargs):
        def begin(model, args, inputs):
            names = "input_ids", "inputs_embeds", "positions", "hidden_states"
            _later(_begin, *map(inputs.get, names))

        def end(model, args, result):
            _later(_end, list(map(on_cpu, tensors_in(result))))

        model.register_forward_pre_hook(begin, with_kwargs=True)
        model.register_forward_hook(end)
