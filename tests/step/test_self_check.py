"""Faults planted in the step are caught at start-up."""

import copy

import pytest
import torch

from tests.support.drafters import drafting_engine
from tests.support.engine import Engine, assert_same, assert_same_output
from tests.support.mixes import greedy
from vllm_overlay.errors import OverlayError


def plant_stale_pointer():
    """Capture a tensor that later admissions do not write to."""
    from vllm_overlay.worker.graphs import sampler

    apply_processors, copies = sampler._apply_processors, []

    def stale(runner, slots, *args):
        if not copies:
            copies.append(slots.num_allowed_token_ids.new_zeros(runner.max_num_reqs))
        apply_processors(runner, slots._replace(num_allowed_token_ids=copies[0]), *args)

    sampler._apply_processors = stale


def plant_host_read():
    from vllm_overlay.worker.graphs import prepare

    begin_step = prepare.begin_step

    def reading(buffers, *args):
        buffers.num_rows.item()
        begin_step(buffers, *args)

    prepare.begin_step = reading


def plant_frozen_rejections():
    """The drafter's graph holds a copy of how many drafts each row had rejected."""
    from vllm_overlay.worker.graphs import draft
    from vllm_overlay.worker.self_check import drafter

    propose = drafter.propose

    def frozen(runner, batch, attention, buffers, *args, **kwargs):
        stale = copy.copy(buffers)
        stale.num_rejected = buffers.zeros
        return propose(runner, batch, attention, stale, *args, **kwargs)

    draft.propose = frozen


def plant_frozen_length():
    """From a burst's second step on, attention misses the newest token."""
    from vllm_overlay.worker.graphs import prepare

    begin_step = prepare.begin_step

    def frozen(buffers, slots, states, inputs, num_padded):
        begin_step(buffers, slots, states, inputs, num_padded)
        is_late = (buffers.step > 0) & (inputs.seq_lens > buffers.decode_len)
        inputs.seq_lens -= is_late.int()

    prepare.begin_step = frozen


def plant_stale_block_table():
    """Attention does not follow a row into its next block."""
    from vllm_overlay.worker.graphs.step import StepGraphs

    gather = StepGraphs.gather_block_tables

    def first_blocks_only(step, staged):
        gather(step, staged)
        step.runner.block_tables.input_block_tables[0][:, 1:] = 0

    StepGraphs.gather_block_tables = first_blocks_only


def plant_parked_write():
    from vllm_overlay.worker.graphs.prepare import Preparer

    prepare = Preparer._prepare

    def writing(step, batch):
        prepare(step, batch)
        step.runner.block_tables.compute_slot_mappings(
            step.buffers.idx_mapping[: batch.num_reqs],
            batch.query_start_loc,
            batch.positions,
            num_tokens_padded=batch.num_tokens,
        )

    Preparer._prepare = writing


def plant_garbage_drafts_after_prompts():
    """Only the drafter's ragged graphs are wrong."""
    from vllm_overlay.worker.graphs import draft

    propose = draft.propose

    def garbage(runner, batch, *args, **kwargs):
        drafts = propose(runner, batch, *args, **kwargs)
        is_decode = set(batch.num_scheduled_tokens) == {runner.decode_query_len}
        return drafts if is_decode else (drafts + 1) % runner.vocab_size

    draft.propose = garbage


def plant_garbage_drafts_in_bursts():
    from vllm_overlay.worker.graphs import draft

    propose = draft.propose

    def garbage(runner, batch, attention, buffers, *args, **kwargs):
        drafts = propose(runner, batch, attention, buffers, *args, **kwargs)
        return (drafts + buffers.step) % runner.vocab_size

    draft.propose = garbage


def plant_wrong_logits_for_prompts():
    from vllm_overlay.worker.graphs import sample

    lay_out_logits = sample.lay_out_logits

    def by_row(buffers, slots, inputs, rows):
        layout = lay_out_logits(buffers, slots, inputs, rows)
        indices = torch.arange(len(layout.indices), device=layout.indices.device)
        return layout._replace(indices=indices)

    sample.lay_out_logits = by_row


def plant_wrong_ragged_graphs():
    from vllm.v1.worker.gpu.cudagraph_utils import ModelCudaGraphManager

    run_fullgraph = ModelCudaGraphManager.run_fullgraph

    def shuffled(manager, shape):
        output = run_fullgraph(manager, shape)
        if shape.uniform_token_count is None:
            manager.hidden_states.copy_(manager.hidden_states.roll(1, dims=0))
        return output

    ModelCudaGraphManager.run_fullgraph = shuffled


@pytest.mark.parametrize(
    ("plant", "method", "message"),
    [
        (plant_frozen_length, None, "seq_lens in step 3"),
        (plant_stale_block_table, None, "hidden states in .* from vLLM's"),
        (plant_parked_write, None, "wrote to a parked row's"),
        (plant_wrong_logits_for_prompts, None, "token ids: greedy"),
        (plant_garbage_drafts_in_bursts, "ngram", "drafts: . of . first"),
        (plant_garbage_drafts_after_prompts, "eagle3", "drafts: 0 of"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_that_only_a_whole_turn_shows(models, plant, method, message):
    options = dict(before=plant, max_num_seqs=4, max_logprobs=0)
    with pytest.raises(OverlayError, match=f"a whole turn .*{message}"):
        (
            drafting_engine(models, method, **options)
            if method
            else Engine(models("dense"), **options)
        )


def test_wrong_ragged_graphs_leave_prompts_to_the_eager_model(models, stock):
    jobs = [greedy([5, 6, 7], 12), greedy([9] * 20, 9, arrives=2)]
    options = dict(overlay="1", steps=4, before=plant_wrong_ragged_graphs)
    with Engine(models("dense"), **options) as engine:
        run = engine.run(jobs)
    assert_same(jobs, run, stock.run(jobs))
    assert run.stock_reasons == {"no_ragged_graphs"}


@pytest.mark.ranks(2)
def test_when_one_rank_fails_all_fall_back(models, stock):
    """One kind fails in its capture and another in its check, on rank 1 alone."""
    plain = [greedy([5, 6], 9, logprobs=0)]
    biased = [greedy([5, 6], 9, allowed_token_ids=[7, 8, 9])]
    options = dict(overlay="1", steps=4, tensor_parallel_size=2, max_num_seqs=2)
    options["worker_extension_cls"] = "tests.step.one_rank.Extension"
    with Engine(models("dense"), **options) as engine:
        runs = engine.run(plain), engine.run(biased)
        by_rank = engine.call(_capabilities)
    assert_same(plain, runs[0], stock.run(plain))
    assert_same_output(biased, runs[1], stock.run(biased))
    assert runs[1].stock_reasons == {"self_check"}
    assert by_rank[0] == by_rank[1]
    assert len(by_rank[0].failed) == 4


def _capabilities(llm):
    return llm.collective_rpc(lambda worker: worker.model_runner.capabilities)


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
