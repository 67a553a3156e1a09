"""Replays each kind of graph on made-up requests, beside vLLM's eager step.

The model itself does not run, so no KV is read or written. The requests are admitted
after the capture, which is what exposes a stale address or a frozen value.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_overlay.step.graphed import GraphedStep, Staged
from vllm_overlay.step.kinds import NO_LOGPROBS, Processing, SamplerKind

_LAST_TOKEN = 3
_FEATURES: dict[Processing, dict[str, Any]] = {
    Processing.TEMPERATURE: {},
    Processing.TOP_K_TOP_P: {"top_k": 3, "top_p": 0.9},
    Processing.ALL: {
        "top_k": 3,
        "min_p": 0.01,
        "allowed_token_ids": [1, 2, _LAST_TOKEN, 4, 5, 6, 7, 8],
        "logit_bias": {_LAST_TOKEN: 3.0, 4: 50.0},
        "_bad_words_token_ids": [[_LAST_TOKEN, 4]],
        "repetition_penalty": 1.5,
        "frequency_penalty": 1.0,
        "presence_penalty": 2.0,
    },
}


class MismatchError(RuntimeError):
    """A graph does not do what vLLM's eager step does."""


def check_prepare(step: GraphedStep) -> None:
    num_rows = min(3, len(step.shapes))  # Three leaves a row of padding.
    _check_inputs(step, num_rows, prompt_tokens=0)
    if step.runner.max_ragged_tokens() > num_rows:
        _check_inputs(step, num_rows, prompt_tokens=2)


def _check_inputs(step: GraphedStep, num_rows: int, prompt_tokens: int) -> None:
    runner, kind = step.runner, SamplerKind(Processing.TEMPERATURE, NO_LOGPROBS)
    with _dummy_batch(step, num_rows, kind, prompt_tokens) as (batch, staged):
        num_tokens = batch.num_tokens
        block_tables, slot_mappings = runner.prepare_attn(batch)
        inputs = {
            "input_ids": batch.input_ids[:num_tokens],
            "positions": batch.positions[:num_tokens],
            "seq_lens": batch.seq_lens,
            "query_start_loc": batch.query_start_loc,
            "slot_mappings": slot_mappings,
            **{f"block table {i}": table[:, 0] for i, table in enumerate(block_tables)},
        }
        if runner.uses_inputs_embeds:
            embeds = runner.model_state.prepare_inputs_embeds(
                {}, batch, runner.req_states
            )
            assert embeds is not None
            inputs["inputs_embeds"] = embeds[:num_tokens]
        for name, value in runner.model_state.prepare_inputs(
            batch, runner.req_states
        ).items():
            inputs[f"the model's {name}"] = value[..., :num_tokens]

        expected = {name: tensor.clone() for name, tensor in inputs.items()}
        for tensor in inputs.values():
            tensor.zero_()
        step.gather_block_tables(staged)
        step.prepare_graph(staged.shape).replay()
        for name, tensor in inputs.items():
            _compare(name, tensor, expected[name])


def check_sampling(step: GraphedStep, kind: SamplerKind) -> None:
    runner, hidden_states = step.runner, step.manager.hidden_states
    assert hidden_states is not None
    # A size with no padding, so that both sides round alike.
    sizes = step.sample_sizes[kind]
    num_rows = sizes[min(1, len(sizes) - 1)]
    hidden_states.normal_()

    with _dummy_batch(step, num_rows, kind) as (batch, staged):
        expected, _, _ = runner.sample(hidden_states, batch, None)
        step.prepare_graph(staged.shape).replay()
        step.sample_graph(kind, num_rows).replay()
        results = step.buffers.download(num_rows, 1, kind.num_logprobs)
        torch.accelerator.synchronize()

        states, tokens = runner.req_states, expected.sampled_token_ids
        _compare("token ids", results.token_ids, tokens)
        _compare(
            "the next input", states.last_sampled_tokens[batch.idx_mapping], tokens
        )
        _compare(
            "the next position",
            states.num_computed_tokens.gpu[batch.idx_mapping],
            batch.seq_lens[:num_rows],
        )
        if (logprobs := expected.logprobs_tensors) is not None:
            _compare("logprobs", results.logprobs[:, 0], logprobs.logprobs)
            _compare("ranks", results.ranks[:, 0], logprobs.selected_token_ranks)


def _compare(name: str, found: Any, expected: torch.Tensor) -> None:
    found, expected = torch.as_tensor(found).cpu().double(), expected.cpu().double()
    # Loose enough for another order of summation, and too tight for another integer.
    if not torch.allclose(found, expected, rtol=0, atol=0.05, equal_nan=True):
        raise MismatchError(f"{name}: the graph gave {found}, and vLLM {expected}")


@contextlib.contextmanager
def _dummy_batch(
    step: GraphedStep, num_rows: int, kind: SamplerKind, prompt_tokens: int = 0
) -> Iterator[tuple[InputBatch, Staged]]:
    """Requests that have each sampled one token, prepared both ways for the next.

    With `prompt_tokens`, the first has that many of its prompt still to compute.
    """
    runner = step.runner
    output = SchedulerOutput.make_empty()
    for row in range(num_rows):
        params = SamplingParams(
            temperature=0 if row % 2 else 1.7,
            seed=hash((row, *kind)),
            logprobs=None if kind.num_logprobs == NO_LOGPROBS else kind.num_logprobs,
            **_FEATURES[kind.processing],
        )
        num_left = 0 if row else prompt_tokens
        prompt = [1, 2, 4, 5][: 1 + row % 2 + num_left]
        request = Request(f"_overlay_check_{row}", prompt, params, None)
        request.num_computed_tokens = len(prompt) - num_left
        block_ids = tuple([row + 1] for _ in runner.kv_cache_config.kv_cache_groups)
        output.scheduled_new_reqs.append(
            NewRequestData.from_request(request, block_ids, prompt)
        )
        output.num_scheduled_tokens[request.request_id] = num_left or 1
    try:
        runner.execute_model(output)  # With no token total yet, this only admits them.
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        state, _ = runner.gather_batch_req_state(output, dummy_run=False)
        assert state is not None
        runner.postprocess_sampled(
            torch.from_numpy(state.idx_mapping_np).to(runner.device),
            torch.full((num_rows, 1), _LAST_TOKEN, device=runner.device),
            num_sampled=torch.from_numpy(~state.is_prefilling_np)
            .to(runner.device)
            .int(),
            num_rejected=step.buffers.zeros,
        )
        staged = step.stage_prompts(output)
        yield runner.prepare_inputs(output, state, staged.shape, 0), staged
    finally:
        cleanup = SchedulerOutput.make_empty()
        cleanup.finished_req_ids = set(output.num_scheduled_tokens)
        runner.execute_model(cleanup)
