"""Sets the graph for a step with prompts beside the eager forward pass."""

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.worker.self_check.compare import (
    MAX_TOLERANCE,
    distances,
    require_near,
)
from vllm_overlay.worker.self_check.requests import (
    MadeUpRequest,
    Outline,
    make_requests,
    on_clean_blocks,
)

# Tokens that are cached, and new. The sum of the new ones is no graph's size.
_PROMPTS = (0, 13), (12, 7), (0, 5)


def check_ragged_graph(runner: GPUModelRunner, max_tokens: int) -> None:
    require_near("hidden states", measure_rounding(runner, max_tokens), MAX_TOLERANCE)


def measure_rounding(runner: GPUModelRunner, max_tokens: int) -> torch.Tensor:
    """How far each token's hidden state is from the eager one, in such a step."""
    outlines = []
    for num_cached, num_new in _PROMPTS[: runner.max_num_reqs]:
        length = min(num_cached + min(num_new, max_tokens), runner.max_model_len)
        if length > num_cached:
            outlines.append(Outline(length, num_cached, length, SamplingParams()))
            max_tokens -= length - num_cached
    requests = make_requests(runner, outlines)
    graphed, eager = (_forward(runner, requests, flag) for flag in (False, True))
    return distances(graphed, eager)


def _forward(
    runner: GPUModelRunner, requests: list[MadeUpRequest], is_eager: bool
) -> torch.Tensor:
    output = SchedulerOutput.make_empty()
    for request in requests:
        request.arrive_in(output)
    output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
    with on_clean_blocks(runner, requests):
        runner.execute_model(output, is_profile=is_eager)
        state = runner.execute_model_state
        assert state is not None
        assert state.hidden_states is not None
        return state.hidden_states[: output.total_num_scheduled_tokens].cpu()
