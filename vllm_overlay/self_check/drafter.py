"""Replays the draft graph on made-up requests, beside vLLM's own drafter."""

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.extensible_kv_cache import (
    ensure_kv_cache_blocks,
    num_committable_kv_blocks,
)
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState

from vllm_overlay.draft.graph import propose
from vllm_overlay.self_check.compare import MismatchError
from vllm_overlay.self_check.step import PLAIN, blocks_per_row, dummy_batch
from vllm_overlay.step.graphed import GraphedStep


def check_drafter(step: GraphedStep) -> None:
    """The drafter writes KV, to blocks that no request holds yet."""
    runner, buffers, manager = step.runner, step.buffers, step.manager
    assert step.drafter is not None
    assert manager.hidden_states is not None
    num_blocks = sum(blocks_per_row(step))
    num_fitting = (num_committable_kv_blocks(runner) - 1) // num_blocks
    num_rows = min(4, len(step.shapes), num_fitting)
    if not num_rows:
        raise MismatchError(f"it needs {num_blocks + 1} KV cache blocks")
    ensure_kv_cache_blocks(runner, 1 + num_rows * num_blocks)
    for states in manager.hidden_states, *manager.aux_hidden_states:
        states.normal_()

    drafts = torch.arange(num_rows * (buffers.decode_len - 1), device=runner.device)
    with dummy_batch(step, num_rows, PLAIN, drafts=drafts.view(num_rows, -1)) as (
        batch,
        staged,
    ):
        step.gather_block_tables(staged)
        step.prepare_graph(staged.shape).replay()
        # As if the rows had accepted different numbers of drafts.
        num_rejected = torch.arange(num_rows, device=runner.device) % buffers.decode_len
        buffers.num_rejected[:num_rows] = num_rejected
        step.drafter.graph(staged.shape, num_rows).replay()
        found = runner.req_states.draft_tokens[batch.idx_mapping]

        block_tables, slot_mappings = runner.prepare_attn(batch)
        metadata = runner.model_state.prepare_attn(
            batch,
            CUDAGraphMode.FULL,
            block_tables,
            slot_mappings,
            runner.attn_groups,
            runner.kv_cache_config,
        )
        by_layer = build_slot_mappings_by_layer(slot_mappings, runner.kv_cache_config)
        attention = AttentionState(metadata, by_layer)
        expected = propose(runner, batch, attention, buffers, step.slots.gpu)
        # Another kernel may break a tie otherwise, so one row in four may differ.
        if (found != expected).any(dim=1).sum() > num_rows // 4:
            raise MismatchError(f"drafts: the graph gave {found}, and vLLM {expected}")
