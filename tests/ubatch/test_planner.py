import itertools
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from vllm.v1.worker.ubatch_utils import is_last_ubatch_empty, maybe_create_ubatch_slices

from vllm_overlay.ubatch import Batch, Split, plan

K = 3


def make(lens, drafts=(), padding=0, padded_rows=0, **more):
    drafts = np.array([*drafts, *[0] * (len(lens) - len(drafts))])
    return Batch(
        np.array(lens), drafts, sum(lens) + padding, len(lens) + padded_rows, **more
    )


def random_batch(rng, with_drafts=True):
    drafts = [
        rng.choice([K, K, K, 1]) for _ in range(rng.choice([0, 1, 4, 9]) * with_drafts)
    ]
    others = [rng.choice([1, 1, 2, 9, 70]) for _ in range(rng.randint(not drafts, 5))]
    lens = [n + 1 for n in drafts] + others
    return make(lens, drafts, rng.choice([0, 0, 3, 60]), rng.choice([0, 5]))


def cuts_of(split):
    return [ubatch.token_slice.start for ubatch in split.padded_slices[1:]]


def assert_well_formed(batch, split, num_ubatches):
    rows = np.repeat(np.arange(len(batch[0])), batch[0]).tolist()  # of each token
    for slices, total in (split.slices, len(rows)), (split.padded_slices, batch[2]):
        assert len(slices) == num_ubatches
        tokens = [range(s.token_slice.start, s.token_slice.stop) for s in slices]
        assert list(itertools.chain(*tokens)) == list(range(total))
    for ubatch, padded in zip(*split):
        assert not padded.is_empty()
        held = sorted(set(rows[ubatch.token_slice])) or rows[-1:]
        assert ubatch.request_slice == slice(held[0], held[-1] + 1)
        assert padded.request_slice.start == held[0]
    assert split.padded_slices[-1].request_slice.stop == batch.num_reqs_padded
    for cut in cuts_of(split):
        if cut < len(rows) and rows[cut - 1] == rows[cut]:
            assert not batch.num_draft_tokens[rows[cut]]


@pytest.mark.parametrize("num_ubatches", [2, 3, 4])
def test_slices_tile_any_batch_with_none_empty_and_no_drafts_parted(num_ubatches):
    rng, num_split = random.Random(num_ubatches), 0
    for _ in range(2000):
        batch = random_batch(rng)
        if isinstance(split := plan(batch, num_ubatches), Split):
            num_split += 1
            assert_well_formed(batch, split, num_ubatches)
            assert all(ubatch.num_tokens for ubatch in split.slices)
        else:
            assert split == "too_small"
            assert len(batch.num_scheduled_tokens) < 2 * num_ubatches
    assert num_split > 1500


@pytest.mark.parametrize("num_ubatches", [2, 3, 4])
def test_at_equal_cuts_it_agrees_with_vllms_helper(num_ubatches):
    rng = random.Random(num_ubatches)
    for _ in range(2000):
        lens, _, padded, rows, *_ = batch = random_batch(rng, with_drafts=False)
        if padded < num_ubatches:
            continue
        expected = maybe_create_ubatch_slices(True, lens, padded, rows, num_ubatches)
        assert plan(batch._replace(fixed_unit=1), num_ubatches) == expected
        if not is_last_ubatch_empty(lens.sum(), padded, num_ubatches):
            assert plan(batch, num_ubatches) == expected


@pytest.mark.parametrize("num_ubatches", [2, 3, 4])
def test_ranks_with_other_batches_make_the_same_cuts(num_ubatches):
    """They share only the padded size, as do the batches that replay one graph."""
    rng = random.Random(num_ubatches)
    for _ in range(300):
        padded, cuts = rng.randint(60, 90), set()
        for _ in range(4):
            drafts = [K] * rng.randint(0, 9)
            lens = [K + 1] * len(drafts) + [rng.randint(1, 24)]
            batch = make(lens, drafts, padded - sum(lens), fixed_unit=K + 1)
            assert_well_formed(batch, split := plan(batch, num_ubatches), num_ubatches)
            cuts.add(tuple(cuts_of(split)))
        assert len(cuts) == 1


def test_nine_speculative_requests_are_cut_between_two():
    assert cuts_of(plan(make([4] * 9, [K] * 9), 2)) == [16]


def test_drafts_that_only_the_device_has_placed_stay_together():
    estimated = dict(drafts=[K] * 4, drafts_are_estimates=True)
    assert plan(make([2, 2, 3, 3], **estimated), 2) == "too_small"
    assert cuts_of(plan(make([2, 2, 3, 3, 4], **estimated), 2)) == [10]


@pytest.mark.parametrize(
    ("num_rows", "more", "expected"),
    [
        (7, {"is_decode": True}, "decode_threshold"),
        (8, {"is_decode": True}, [4]),
        (19, {}, "prefill_threshold"),
        (20, {}, [10]),
        (20, {"has_whole_graph": True}, "graph"),
    ],
)
def test_thresholds_and_graphs(num_rows, more, expected):
    thresholds = SimpleNamespace(
        use_ubatching=True, dbo_decode_token_threshold=8, dbo_prefill_token_threshold=20
    )
    split = plan(make([1] * num_rows, **more), 2, thresholds)
    assert (split if isinstance(split, str) else cuts_of(split)) == expected


@pytest.mark.parametrize("points", [5, np.int32(5), [5, 10], [np.int64(5), 10]])
def test_split_points_of_each_type(points):
    assert cuts_of(plan(make([20]), 3, split_points=points)) == [5, 10]


@pytest.mark.parametrize("points", [[10, 5], [5, 5], [0, 5], [5, 20], [-1, 5], [5]])
def test_bad_split_points_are_named(points):
    with pytest.raises(ValueError, match=re.escape(f"not {points}")):
        plan(make([20]), 3, split_points=points)


def test_split_points_that_part_drafts_are_refused():
    assert plan(make([4, 4], [K, K]), 2, split_points=[3]) == "drafts"
