"""Faults planted in the step are caught at start-up."""

import copy

import pytest

from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same, assert_same_output
from tests.support.mixes import greedy
from vllm_overlay.errors import OverlayError


def plant_stale_pointer():
    """Capture a tensor that later admissions do not write to."""
    from vllm_overlay.step import sampling

    apply_processors, copies = sampling._apply_processors, []

    def stale(runner, slots, *args):
        if not copies:
            copies.append(slots.num_allowed_token_ids.new_zeros(runner.max_num_reqs))
        apply_processors(runner, slots._replace(num_allowed_token_ids=copies[0]), *args)

    sampling._apply_processors = stale


def plant_host_read():
    from vllm_overlay.step import graphed

    begin_step = graphed.begin_step

    def reading(buffers, *args):
        buffers.num_rows.item()
        begin_step(buffers, *args)

    graphed.begin_step = reading


def plant_frozen_rejections():
    """The drafter's graph holds a copy of how many drafts each row had rejected."""
    from vllm_overlay.draft import graph, self_check

    propose = self_check.propose

    def frozen(runner, batch, attention, buffers, *args, **kwargs):
        stale = copy.copy(buffers)
        stale.num_rejected = buffers.zeros
        return propose(runner, batch, attention, stale, *args, **kwargs)

    graph.propose = frozen


def test_a_wrong_draft_graph_is_caught(models):
    with pytest.raises(OverlayError, match=r"graph for drafting .* drafts"):
        drafting_engine(
            models, "draft_model", before=plant_frozen_rejections, max_num_seqs=4
        )


def test_a_mismatch_turns_off_only_that_kind(models, stock):
    plain, biased = (
        [greedy([5, 6], 9)],
        [greedy([5, 6], 9, allowed_token_ids=[7, 8, 9])],
    )
    with Engine(
        models("dense"), overlay="1", steps=4, before=plant_stale_pointer
    ) as engine:
        assert_same(plain, engine.run(plain), stock.run(plain))
        run = engine.run(biased)
    assert_same_output(biased, run, stock.run(biased))
    assert (run.counts["graph"], run.stock_reasons) == (0, {"self_check"})


def test_a_failed_capture_leaves_vllms_own_path_working(models, stock):
    jobs = [greedy([5, 6], 9)]
    with Engine(
        models("dense"), overlay="1", steps=4, before=plant_host_read
    ) as engine:
        run = engine.run(jobs)
    assert_same_output(jobs, run, stock.run(jobs))
    assert (run.counts["graph"], run.stock_reasons) == (0, {"self_check"})


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (plant_stale_pointer, "graph for all .* token ids"),
        (plant_host_read, "capturing"),
    ],
)
def test_strict_makes_it_an_error(models, plant, message):
    with pytest.raises(OverlayError, match=message):
        Engine(models("dense"), before=plant)
