"""Replays the draft graph on made-up requests, beside vLLM's own drafter."""

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.extensible_kv_cache import (
    ensure_kv_cache_blocks,
    num_committable_kv_blocks,
)
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer
from vllm.v1.worker.gpu.cudagraph_utils import AttentionState

from vllm_overlay.plan import SamplerKind
from vllm_overlay.worker.graphs.draft import propose
from vllm_overlay.worker.graphs.step import StepGraphs
from vllm_overlay.worker.self_check.compare import MismatchError
from vllm_overlay.worker.self_check.parts import blocks_per_row, made_up_batch


def check_drafter(graphs: StepGraphs, kind: SamplerKind) -> None:
    """The drafter writes KV, to blocks that no request holds yet."""
    runner, buffers, manager = graphs.runner, graphs.buffers, graphs.manager
    assert manager.hidden_states is not None
    num_blocks = sum(blocks_per_row(graphs))
    num_fitting = (num_committable_kv_blocks(runner) - 1) // num_blocks
    num_rows = min(4, len(graphs.shapes), num_fitting)
    if not num_rows:
        raise MismatchError(f"it needs {num_blocks + 1} KV cache blocks")
    ensure_kv_cache_blocks(runner, 1 + num_rows * num_blocks)
    for states in manager.hidden_states, *manager.aux_hidden_states:
        states.normal_()

    drafts = torch.arange(num_rows * (buffers.decode_len - 1), device=runner.device)
    with made_up_batch(graphs, num_rows, kind, drafts=drafts.view(num_rows, -1)) as (
        batch,
        staged,
    ):
        graphs.gather_block_tables(staged)
        staged.prepare.replay()
        # As if the rows had accepted different numbers of drafts.
        num_rejected = torch.arange(num_rows, device=runner.device) % buffers.decode_len
        buffers.num_rejected[:num_rows] = num_rejected
        assert staged.draft is not None
        staged.draft.replay()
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
        expected = propose(runner, batch, attention, buffers, graphs.slots.gpu)
        # Another kernel may break a tie otherwise, so one row in four may differ.
        if (found != expected).any(dim=1).sum() > num_rows // 4:
            raise MismatchError(f"drafts: the graph gave {found}, and vLLM {expected}")
