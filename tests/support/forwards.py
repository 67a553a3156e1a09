"""Notes each forward pass that a real runner dispatches, and changes nothing."""

from typing import NamedTuple

from tests.support.engine import run_jobs, runner_of


class Row(NamedTuple):
    new_tokens: int  # without drafts
    drafts: int
    context: int  # prompt tokens already computed
    in_prompt: bool

    @property
    def computes_as_decode(self):
        return not self.in_prompt or (self.new_tokens == 1 and self.context > 0)


class Forward(NamedTuple):
    rows: list
    graph: str  # "decode", "ragged" or "none"


def run_noting_forwards(llm, jobs):
    runner, forwards, batches = runner_of(llm), [], []
    gather, manager = runner.gather_batch_req_state, runner.cudagraph_manager
    dispatch = manager.dispatch

    def noting_gather(*args, **kwargs):
        batch, uniform_len = gather(*args, **kwargs)
        batches.append(batch)
        return batch, uniform_len

    def noting_dispatch(*args, **kwargs):
        shape = dispatch(*args, **kwargs)
        graph = "decode" if shape.uniform_token_count else "ragged"
        is_full = shape.cg_mode.name == "FULL"
        forwards.append(Forward(_rows(batches.pop()), graph if is_full else "none"))
        return shape

    runner.gather_batch_req_state, manager.dispatch = noting_gather, noting_dispatch
    try:
        return run_jobs(llm, jobs), forwards
    finally:
        del runner.gather_batch_req_state, manager.dispatch


def _rows(batch):
    drafts = batch.num_draft_tokens_np
    drafts = 0 * batch.num_scheduled_tokens if drafts is None else drafts
    columns = (
        batch.num_scheduled_tokens - drafts,
        drafts,
        batch.num_computed_prefill_tokens_np,
        batch.is_prefilling_np,
    )
    return [Row(*row) for row in zip(*(column.tolist() for column in columns))]
