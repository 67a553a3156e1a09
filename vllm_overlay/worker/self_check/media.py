"""Replays the prepare graph on requests whose M-RoPE positions media have shifted."""

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_overlay.plan import SamplerKind, Segment
from vllm_overlay.worker.graphs.step import StepGraphs
from vllm_overlay.worker.self_check.compare import require_equal
from vllm_overlay.worker.self_check.parts import made_up_batch

_DELTAS = np.array([-2, 3, -1])  # These keep the made-up requests' positions in range.


def check_positions(graphs: StepGraphs, kind: SamplerKind) -> None:
    """The deltas change after admission, as under video pruning, and a row parks."""
    runner = graphs.runner
    if (rope := getattr(runner.model_state, "rope_state", None)) is None:
        return
    num_rows = min(len(_DELTAS), len(graphs.shapes))
    with made_up_batch(graphs, num_rows, kind) as (batch, _):
        rope.prefill_delta.np[batch.idx_mapping_np] = _DELTAS[:num_rows]
        rope.apply_staged_writes()
        inputs = runner.model_state.prepare_inputs(batch, runner.req_states)
        positions, length = inputs["positions"], graphs.buffers.decode_len
        live = slice(length, batch.num_tokens)
        expected = positions[:, live].clone()

        steps = [0, *[1] * (num_rows - 1)]
        burst = Segment(batch.req_ids, steps, kind, is_burst=True)
        staged = graphs.stage(burst, SchedulerOutput.make_empty())
        positions.fill_(-1)
        graphs.gather_block_tables(staged)
        staged.prepare.replay()
        require_equal("positions after media", positions[:, live], expected)
        require_equal("parked and padded positions", positions, positions.clamp(min=0))
