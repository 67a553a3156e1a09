"""Replays the prepare and sampling graphs on made-up requests, beside vLLM's code.

The target model does not run. The requests are admitted after the capture, which is
what exposes a stale address or a frozen value.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from vllm.sampling_params import SamplingParams
from vllm.utils.math_utils import cdiv
from vllm.v1.core.sched.output import GrammarOutput, NewRequestData, SchedulerOutput
from vllm.v1.request import Request
from vllm.v1.worker.gpu.input_batch import InputBatch

from vllm_overlay.plan import NO_LOGPROBS, Processing, SamplerKind, Segment
from vllm_overlay.worker.graphs.forward import max_ragged_tokens
from vllm_overlay.worker.graphs.sample import MIN_CHUNK_ROWS
from vllm_overlay.worker.graphs.step import StagedBatch, StepGraphs
from vllm_overlay.worker.self_check.compare import require_equal
from vllm_overlay.worker.self_check.lora import (
    compute_logits,
    forward_mapping,
    head_mapping,
    lora_for,
    map_as_vllm,
)
from vllm_overlay.worker.self_check.requests import finish

_PROMPT, _LAST_TOKEN = [1, 2, 4, 5], 3
_FEATURES: dict[Processing, dict[str, Any]] = {
    Processing.NONE: {},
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


def check_prepare(graphs: StepGraphs, kind: SamplerKind, with_prompt: bool) -> None:
    num_rows = min(3, len(graphs.shapes))  # Three leaves a row of padding.
    if not with_prompt:
        _check_inputs(graphs, num_rows, kind, prompt_tokens=0)
    elif max_ragged_tokens(graphs.runner) > num_rows * graphs.buffers.decode_len:
        _check_inputs(graphs, num_rows, kind, prompt_tokens=2)


def _check_inputs(
    graphs: StepGraphs, num_rows: int, kind: SamplerKind, prompt_tokens: int
) -> None:
    runner = graphs.runner
    with made_up_batch(graphs, num_rows, kind, prompt_tokens) as (batch, staged):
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
        inputs |= forward_mapping(graphs.lora, num_tokens)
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

        with _written_again(inputs):
            graphs.gather_block_tables(staged)
            staged.prepare.replay()


@contextlib.contextmanager
def _written_again(tensors: dict[str, torch.Tensor]) -> Iterator[None]:
    """They hold what vLLM wrote. They are wiped, and the graphs must write the same."""
    expected = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in tensors.values():
        tensor.zero_()
    yield
    for name, tensor in tensors.items():
        require_equal(name, tensor, expected[name])


def check_sampling(graphs: StepGraphs, kind: SamplerKind) -> None:
    runner, hidden_states = graphs.runner, graphs.manager.hidden_states
    assert hidden_states is not None
    # A size with no padding, so that both sides round alike.
    sizes = graphs.sample_sizes[kind]
    num_rows = sizes[min(1, len(sizes) - 1)]
    hidden_states.normal_()
    length, drafts = runner.decode_query_len, None
    if length > 1:  # The likeliest, so that some are accepted.
        loras = [lora_for(runner, i // length) for i in range(num_rows * length)]
        logits = compute_logits(runner, hidden_states[: len(loras)], loras)
        drafts = logits.argmax(dim=-1).view(num_rows, length)[:, :-1]

    with made_up_batch(graphs, num_rows, kind, drafts=drafts) as (batch, staged):
        # The first row may have only odd tokens, and no more than one draft.
        odd = np.full((length, cdiv(runner.vocab_size, 32)), ~0x55555555, np.int32)
        grammar = GrammarOutput(batch.req_ids[:1], odd, [min(length - 1, 1)], [-1])
        expected, counts, num_rejected = runner.sample(hidden_states, batch, grammar)
        graphs.masks.set(grammar, {batch.req_ids[0]: 0})
        # Of a batch that is sampled in chunks, only the last one's mapping is left.
        lora = graphs.lora if num_rows <= MIN_CHUNK_ROWS else None
        with _written_again(head_mapping(lora, num_rows * length)):
            staged.prepare.replay()
            staged.sample.replay()
        results = graphs.buffers.download(num_rows, 1, kind.num_logprobs)
        torch.accelerator.synchronize()

        states, tokens = runner.req_states, expected.sampled_token_ids
        is_real = torch.arange(length, device=runner.device) < counts[:, None]
        require_equal("token ids", results.token_ids[:, 0], tokens.where(is_real, -1))
        require_equal(
            "the next input",
            states.last_sampled_tokens[batch.idx_mapping],
            tokens.gather(1, counts[:, None].long() - 1),
        )
        require_equal(
            "the next position",
            states.num_computed_tokens.gpu[batch.idx_mapping],
            batch.seq_lens[:num_rows] - num_rejected,
        )
        if (logprobs := expected.logprobs_tensors) is not None:
            found, wanted = results.token_ids >= 0, is_real.view(-1)
            require_equal(
                "logprobs", results.logprobs[found], logprobs.logprobs[wanted]
            )
            require_equal(
                "ranks", results.ranks[found], logprobs.selected_token_ranks[wanted]
            )


def blocks_per_row(graphs: StepGraphs) -> list[int]:
    """In each KV cache group, for a dummy request's step and the drafts after it."""
    num_tokens = len(_PROMPT) + 2 * graphs.buffers.decode_len
    tables = graphs.runner.block_tables
    return [cdiv(num_tokens, block_size) for block_size in tables.block_sizes]


@contextlib.contextmanager
def made_up_batch(
    graphs: StepGraphs,
    num_rows: int,
    kind: SamplerKind,
    prompt_tokens: int = 0,
    drafts: torch.Tensor | None = None,  # [num_rows, num_drafts]
) -> Iterator[tuple[InputBatch, StagedBatch]]:
    """Requests that have each sampled one token, prepared both ways for the next.

    With `prompt_tokens`, the first has that many of its prompt still to compute.
    """
    runner, length = graphs.runner, graphs.buffers.decode_len
    output, free_blocks = SchedulerOutput.make_empty(), itertools.count(1)
    for row in range(num_rows):
        params = SamplingParams(
            temperature=0 if row % 2 else 1.7 if kind.processing else 1,
            seed=hash((row, *kind)),
            max_tokens=runner.max_model_len,
            logprobs=None if kind.num_logprobs == NO_LOGPROBS else kind.num_logprobs,
            **_FEATURES[kind.processing],
        )
        num_left = 0 if row else prompt_tokens
        prompt = _PROMPT[: 1 + row % 2 + num_left]
        request = Request(f"_overlay_check_{row}", prompt, params, None)
        request.lora_request = lora_for(runner, row)
        request.num_computed_tokens = len(prompt) - num_left
        block_ids = tuple(
            list(itertools.islice(free_blocks, n)) for n in blocks_per_row(graphs)
        )
        output.scheduled_new_reqs.append(
            NewRequestData.from_request(request, block_ids, prompt)
        )
        output.num_scheduled_tokens[request.request_id] = num_left or length
        if length > 1 and not num_left:
            output.scheduled_spec_decode_tokens[request.request_id] = [-1] * (
                length - 1
            )
    try:
        output.total_num_scheduled_tokens = sum(output.num_scheduled_tokens.values())
        runner.update_states(output)
        runner.write_states(output)
        state, _ = runner.gather_batch_req_state(output, dummy_run=False)
        assert state is not None
        slots = torch.from_numpy(state.idx_mapping_np).to(runner.device)
        runner.req_states.draft_tokens[slots] = _PROMPT[1] if drafts is None else drafts
        runner.postprocess_sampled(
            slots,
            torch.full((num_rows, 1), _LAST_TOKEN, device=runner.device),
            num_sampled=torch.from_numpy(~state.is_prefilling_np)
            .to(runner.device)
            .int(),
            num_rejected=graphs.buffers.zeros,
        )
        staged = graphs.stage(Segment([], [], kind), output)
        shape = staged.shape
        batch = runner.prepare_inputs(output, state, shape, shape.num_active_loras)
        map_as_vllm(runner, batch)
        yield batch, staged
    finally:
        finish(runner, list(output.num_scheduled_tokens))
