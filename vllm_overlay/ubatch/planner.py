"""Plans a batch's micro-batches. docs/microbatches.md explains each reason for none."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from vllm.v1.worker.ubatch_utils import (
    UBatchSlices,
    check_ubatch_thresholds,
    is_last_ubatch_empty,
    maybe_create_ubatch_slices,
)

if TYPE_CHECKING:
    from vllm.config import ParallelConfig


class Batch(NamedTuple):
    num_scheduled_tokens: np.ndarray  # [num_reqs], with the drafts
    num_draft_tokens: np.ndarray | None  # [num_reqs]; rows with drafts come first
    num_tokens_padded: int
    num_reqs_padded: int
    is_decode: bool = False  # a uniform one, which has a threshold of its own
    has_whole_graph: bool = False  # a FULL graph that only the unsplit batch can use
    # Under adaptive verification only the device knows which rows have the drafts.
    drafts_are_estimates: bool = False
    # Set if the cuts must follow from `num_tokens_padded` alone, as multiples of this.
    # They must across data-parallel ranks, and in a graph.
    fixed_unit: int | None = None


class Split(NamedTuple):
    slices: UBatchSlices
    padded_slices: UBatchSlices  # The last takes the padding.


def plan(
    batch: Batch,
    num_ubatches: int,
    thresholds: "ParallelConfig | None" = None,
    split_points: int | np.integer | list[int] | None = None,
) -> Split | str:
    """The slices, or the reason not to split.

    `split_points` are the cuts, or the distance between them. They are taken as they
    are, or refused: with a ValueError if malformed, and a reason if they part drafts.
    """
    ends = batch.num_scheduled_tokens.cumsum()
    num_tokens = int(ends[-1])
    if batch.has_whole_graph:
        return "graph"
    if thresholds and not check_ubatch_thresholds(
        thresholds, num_tokens, batch.is_decode
    ):
        return "decode_threshold" if batch.is_decode else "prefill_threshold"

    bounds = _draft_bounds(batch, ends)
    if split_points is None:
        split_points = _choose_cuts(batch, num_ubatches, num_tokens, bounds)
        if split_points is None:
            return "too_small"
    slices, padded_slices = maybe_create_ubatch_slices(
        True,
        batch.num_scheduled_tokens,
        batch.num_tokens_padded,
        batch.num_reqs_padded,
        num_ubatches,
        split_points,
    )
    assert slices is not None
    assert padded_slices is not None
    cuts = (ubatch.token_slice.start for ubatch in slices[1:])
    if any(_nearest_allowed(cut, bounds) != cut for cut in cuts):
        return "drafts"
    return Split(slices, padded_slices)


def _draft_bounds(batch: Batch, ends: np.ndarray) -> np.ndarray:
    """Where the leading runs of tokens end that must each stay together."""
    drafts = batch.num_draft_tokens
    bounds = ends[: 0 if drafts is None else np.count_nonzero(drafts)]
    return bounds[-1:] if batch.drafts_are_estimates else bounds


def _nearest_allowed(cut: int, bounds: np.ndarray, after: int = -1) -> int:
    if not len(bounds) or cut >= bounds[-1]:
        return cut
    index = bounds.searchsorted(cut)
    below, above = int(bounds[index - 1]) if index else 0, int(bounds[index])
    return below if below > after and cut - below <= above - cut else above


def _choose_cuts(
    batch: Batch, num_ubatches: int, num_tokens: int, bounds: np.ndarray
) -> list[int] | None:
    padded = batch.num_tokens_padded
    if unit := batch.fixed_unit:
        # This may leave a micro-batch all padding, which the slices then allow for.
        distance = padded // (unit * num_ubatches) * unit
        return [distance * i for i in range(1, num_ubatches)] if distance else None

    is_spread_thin = is_last_ubatch_empty(num_tokens, padded, num_ubatches)
    distance = (num_tokens if is_spread_thin else padded) // num_ubatches
    cuts = [0]
    for i in range(1, num_ubatches):
        wanted = max(distance * i, cuts[-1] + 1)
        cuts.append(_nearest_allowed(wanted, bounds, after=cuts[-1]))
    return cuts[1:] if cuts[-1] < num_tokens else None
