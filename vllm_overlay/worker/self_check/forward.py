"""Sets the graph for a step with prompts beside the eager forward pass."""

from collections.abc import Sequence

import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.self_check.compare import (
    MAX_TOLERANCE,
    distances,
    require_near,
    tolerance_for,
)
from vllm_overlay.worker.self_check.requests import (
    MadeUpRequest,
    Outline,
    make_requests,
    on_clean_blocks,
)

# Tokens that are cached, and new. The sum of the new ones is no graph's size.
_PROMPTS = (0, 13), (12, 7), (0, 5)
_LONG_PROMPT, _TILE_SIZE = (12, 141), 64  # It spans three of a kernel's tiles.


def check_ragged_graph(runner: GPUModelRunner, max_tokens: int) -> None:
    """A fault in how a query is cut spares short prompts, which show the rounding."""
    prompts = _PROMPTS[: runner.max_num_reqs]
    if runner.max_num_reqs > 1 and max_tokens > _TILE_SIZE:
        prompts = *prompts[: runner.max_num_reqs - 1], _LONG_PROMPT
    by_request = _measure(runner, prompts, max_tokens)
    short = torch.cat([gaps for gaps in by_request if len(gaps) <= _TILE_SIZE])
    require_near("hidden states", short, MAX_TOLERANCE)
    tolerance = tolerance_for(runner.dtype == torch.float32, float(short.median()))
    if len(long := by_request[-1]) > _TILE_SIZE:
        for gaps in long.tensor_split(cdiv(len(long), _TILE_SIZE)):
            require_near("hidden states of a long prompt", gaps, tolerance)


def measure_rounding(runner: GPUModelRunner, max_tokens: int) -> torch.Tensor:
    """How far each token's hidden state is from the eager one, in such a step."""
    return torch.cat(_measure(runner, _PROMPTS[: runner.max_num_reqs], max_tokens))


def _measure(
    runner: GPUModelRunner, prompts: Sequence[tuple[int, int]], max_tokens: int
) -> tuple[torch.Tensor, ...]:  # by request
    outlines = []
    for num_cached, num_new in prompts:
        length = min(num_cached + min(num_new, max_tokens), runner.max_model_len)
        if length > num_cached:
            outlines.append(Outline(length, num_cached, length, SamplingParams()))
            max_tokens -= length - num_cached
    requests = make_requests(runner, outlines)
    graphed, eager = (_forward(runner, requests, flag) for flag in (False, True))
    return distances(torch.cat(graphed), torch.cat(eager)).split(list(map(len, eager)))


def _forward(
    runner: GPUModelRunner, requests: list[MadeUpRequest], is_eager: bool
) -> list[torch.Tensor]:  # by request, [query_len, hidden_size]
    output = SchedulerOutput.make_empty()
    for request in requests:
        request.arrive_in(output)
    output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
    with on_clean_blocks(runner, requests):
        runner.execute_model(output, is_profile=is_eager)
        state = runner.execute_model_state
        assert state is not None
        assert state.hidden_states is not None
        batch = state.input_batch
        rows = state.hidden_states[: batch.num_tokens].cpu()
        found = dict(
            zip(batch.req_ids, rows.split(batch.num_scheduled_tokens.tolist()))
        )
        return [found[request.req_id] for request in requests]
