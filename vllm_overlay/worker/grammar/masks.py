"""Masks on the device, where a sampling graph can reach them.

Most masks repeat, so each is uploaded once, and a step names the ones that it needs.
"""

import functools
import secrets

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.triton_utils import tl, triton
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.core.sched.output import GrammarOutput
from xxhash import xxh3_128_digest

_BLOCK_SIZE = 8192
_SPARE_MASKS = 1024  # beyond those that one step could need
# What a logit has in place of a mask's index:
_NO_MASK = -1
_UNREACHABLE = -2  # The draft that leads to it is dropped.


@triton.jit
def _apply_masks_kernel(
    logits_ptr,  # [num_logits, vocab_size]
    logits_stride,
    input_ids_ptr,  # [num_logits]
    mask_ids_ptr,  # [num_logits]
    masks_ptr,  # [num_masks, num_words]
    num_words,
    vocab_size,
    UNREACHABLE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    logit, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    mask_id = tl.load(mask_ids_ptr + logit).to(tl.int64)
    if mask_id < 0:
        if (mask_id == UNREACHABLE) & (block == 0):
            tl.store(input_ids_ptr + logit, -1)
        return
    token = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    word = token // 32
    bits = tl.load(masks_ptr + mask_id * num_words + word, word < num_words, other=0)
    is_banned = ((bits >> (token % 32)) & 1 == 0) & (token < vocab_size)
    tl.store(logits_ptr + logit * logits_stride + token, -float("inf"), is_banned)


class MaskTable:
    """The masks that the device holds, and which of them each logit takes."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self._shape = (
            config.scheduler_config.max_num_seqs,
            config.uniform_decode_query_len,
        )
        new = functools.partial(torch.full, dtype=torch.int32, device=device)
        self._mask_ids = new(self._shape, _NO_MASK)
        num_words = triton.cdiv(config.model_config.get_vocab_size(), 32)
        # No graph samples more rows than can decode together, with all their drafts.
        max_tokens = config.scheduler_config.max_num_batched_tokens
        num_masks = min(self._mask_ids.numel(), max_tokens) + _SPARE_MASKS
        self._masks = new((num_masks, num_words), 0)
        self._known: dict[bytes, int] = {}  # digest -> index in `_masks`
        # A secret seed, so that no client can aim a grammar at another's digest.
        self._seed = secrets.randbits(64)
        self._is_set = False
        # An invalid draft stays, for its mask to reject: see vLLM's `limit_drafts`.
        drafting = config.speculative_config
        self._verifies_invalid = (
            drafting is not None and drafting.rejection_sample_method != "synthetic"
        )

    def clear(self) -> None:
        if self._is_set:
            self._mask_ids.fill_(_NO_MASK)
            self._is_set = False

    def set(self, grammar: GrammarOutput, rows: dict[str, int]) -> None:
        """For the sampling graphs that are launched from now on."""
        req_ids, positions = grammar.structured_output_request_ids, self._shape[1]
        mask_ids = np.full((len(req_ids), positions), _UNREACHABLE, np.int32)
        limits = np.array(grammar.num_acceptable_drafts, np.intp)
        has_mask = np.arange(positions) <= limits[:, None]
        mask_ids[has_mask] = self._upload(grammar.grammar_bitmask, has_mask.ravel())
        if self._verifies_invalid:
            cut = np.flatnonzero(np.array(grammar.invalid_draft_ids) >= 0)
            mask_ids[cut, limits[cut] + 1] = mask_ids[cut, limits[cut]]

        by_row = np.full(self._shape, _NO_MASK, np.int32)
        by_row[[rows[req_id] for req_id in req_ids]] = mask_ids
        async_tensor_h2d(by_row, out=self._mask_ids)
        self._is_set = True

    def _upload(self, bitmask: np.ndarray, is_used: np.ndarray) -> list[int]:
        used = np.flatnonzero(is_used).tolist()
        digests = [xxh3_128_digest(bitmask[row], self._seed) for row in used]
        if len(self._known) + len(used) > len(self._masks):
            self._known.clear()  # Steps that use them are earlier in the stream.
        known, start = self._known, len(self._known)
        if new := {key: row for key, row in zip(digests, used) if key not in known}:
            known.update(zip(new, range(start, start + len(new))))
            target = self._masks[start : len(known)]
            async_tensor_h2d(bitmask[list(new.values())], out=target)
        return list(map(known.__getitem__, digests))

    def apply(
        self,
        rows: slice,
        logits: torch.Tensor,  # [num_rows * decode_len, vocab_size]
        input_ids: torch.Tensor,  # [num_rows * decode_len]
    ) -> None:
        """Every sampling graph holds this. With no mask set, it changes nothing."""
        num_logits, vocab_size = logits.shape
        _apply_masks_kernel[(num_logits, triton.cdiv(vocab_size, _BLOCK_SIZE))](
            logits,
            logits.stride(0),
            input_ids,
            self._mask_ids[rows],
            self._masks,
            self._masks.shape[1],
            vocab_size,
            UNREACHABLE=_UNREACHABLE,
            BLOCK_SIZE=min(_BLOCK_SIZE, triton.next_power_of_2(vocab_size)),
        )
