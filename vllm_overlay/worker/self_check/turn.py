"""Judges the trial turn: inputs, hidden states, tokens, KV, recurrent state, drafts."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_overlay.plan import SamplerKind
from vllm_overlay.worker.self_check.compare import (
    MismatchError,
    distances,
    require_equal,
    require_near,
    state_distance,
)
from vllm_overlay.worker.self_check.lora import compute_logits
from vllm_overlay.worker.self_check.requests import MadeUpRequest, number_type
from vllm_overlay.worker.self_check.trial import Record, Step, Trial
from vllm_overlay.worker.turn.run import TurnRunner

# A tie can go either way, so just over this share of the drafts must be vLLM's.
_MIN_AGREEMENT, _MIN_DRAFTS = 0.25, 4


class _Pair(NamedTuple):
    """One request's step, from the graphs and from vLLM."""

    request: MadeUpRequest
    step: int
    start: int  # the position of its first token
    end: int  # the tokens that are computed for good once it is over
    found: Record
    expected: Record


def check_turn(turns: TurnRunner, kind: SamplerKind, tolerance: float) -> None:
    trial, runner = Trial(turns), turns.graphs.runner
    found = trial.run_graphs(kind)
    pairs = list(_live_pairs(trial, found, trial.run_vllm(found)))
    _check_greedy_tokens(runner, pairs)  # First, since its logits are collective.
    for pair in pairs:
        for name, values in pair.found.inputs.items():
            require_equal(
                f"{name} in step {pair.step}", values, pair.expected.inputs[name]
            )
    _check_hidden_states(pairs, tolerance)
    _check_kv(runner, pairs, tolerance)
    _check_states(runner, pairs, tolerance)
    if trial.parks:
        _check_parked([each[trial.parks] for each in found[-trial.burst_steps :]])
    # Ragged steps and bursts have draft graphs of their own. Once a row has reached its
    # limit, it drafts from fewer tokens than it does in vLLM.
    first_of_burst = len(found) - trial.burst_steps
    _check_drafts([pair for pair in pairs if pair.step < first_of_burst])
    _check_drafts(
        [
            p
            for p in pairs
            if p.step >= first_of_burst and p.request.req_id != trial.parks
        ]
    )


def _live_pairs(
    trial: Trial, found: list[Step], expected: list[Step]
) -> Iterator[_Pair]:
    for request in trial.requests:
        req_id, start, size = (
            request.req_id,
            request.outline.num_cached,
            len(request.prompt),
        )
        indices = [index for index, step in enumerate(found) if req_id in step]
        limit = size + (request.outline.params.max_tokens or 0)
        for index in indices[:2] if req_id == trial.parks else indices:
            size = min(size + len(found[index][req_id].token_ids), limit)
            records = found[index][req_id], expected[index][req_id]
            yield _Pair(request, index, start, size - 1, *records)
            start = size - 1


def _require_near_in_groups(
    name: str, pairs: list[_Pair], gaps: list[torch.Tensor], tolerance: float
) -> None:
    """A fault may show in only one step, or in only one request's decodes."""
    groups: dict[str, list[torch.Tensor]] = {}
    for pair, gap in zip(pairs, gaps):
        part = "prompt" if pair.start < len(pair.request.prompt) else "decodes"
        for key in f"step {pair.step}", f"the {part} of {pair.request.req_id}":
            groups.setdefault(key, []).append(gap)
    for key, group in groups.items():
        require_near(f"{name} in {key}", torch.cat(group), tolerance)


def _gaps(
    found: list[torch.Tensor], expected: list[torch.Tensor]
) -> list[torch.Tensor]:
    gaps = distances(torch.cat(found), torch.cat(expected))
    return list(gaps.split(list(map(len, found))))


def _check_hidden_states(pairs: list[_Pair], tolerance: float) -> None:
    gaps = _gaps(
        [pair.found.hidden_states for pair in pairs],
        [pair.expected.hidden_states for pair in pairs],
    )
    _require_near_in_groups("hidden states", pairs, gaps, tolerance)


def _check_greedy_tokens(runner: GPUModelRunner, pairs: list[_Pair]) -> None:
    """A row's last token is never a draft, so it is the likeliest at its position."""
    hidden_states, token_ids, loras = [], [], []
    for request, _, start, _, found, _ in pairs:
        if request.outline.params.temperature == 0:
            index = -1 if start < len(request.prompt) else len(found.token_ids) - 1
            hidden_states.append(found.hidden_states[index])
            token_ids.append(found.token_ids[-1:] or [-1])
            loras.append(request.lora)
    states = torch.stack(hidden_states).to(runner.device)
    logits = compute_logits(runner, states, loras).float().cpu()
    tokens = torch.tensor(token_ids)
    require_equal("token ids of rows that sample", tokens, tokens.clamp(min=0))
    slack = 0.1 * (logits.amax(dim=1) - logits.median(dim=1).values)
    if runner.masked_token_ids is not None:
        logits[:, runner.masked_token_ids.cpu()] = -torch.inf
    regrets = logits.amax(dim=1) - logits.gather(1, tokens.clamp(min=0))[:, 0]
    if (regrets > slack).any():
        raise MismatchError(f"token ids: greedy ones are {regrets} below the likeliest")


def _check_kv(runner: GPUModelRunner, pairs: list[_Pair], tolerance: float) -> None:
    for before, pair in pairwise(pairs):
        if before.request is pair.request:
            old, new = before.found.kv, pair.found.kv
            _require_unchanged("KV of", "an earlier token's", old, new, pair.start)
    for layer, kv in pairs[0].found.kv.items():
        if dtype := number_type(runner, kv):
            gaps = _gaps(
                [p.found.kv[layer][p.start : p.end].view(dtype) for p in pairs],
                [p.expected.kv[layer][p.start : p.end].view(dtype) for p in pairs],
            )
            _require_near_in_groups(f"KV of {layer}", pairs, gaps, tolerance)


def _check_states(runner: GPUModelRunner, pairs: list[_Pair], tolerance: float) -> None:
    for name in pairs[0].found.states:
        gaps = [
            state_distance(p.found.states[name], p.expected.states[name]) for p in pairs
        ]
        _require_near_in_groups(f"recurrent {name}", pairs, gaps, tolerance)
    # A block that a request has left is one that the prefix cache may hand to others.
    for before, pair in pairwise(pairs):
        if before.request is pair.request and pair.found.states:
            num_left = pair.start // (runner.cache_config.mamba_block_size or 1)
            old, new = before.found.states, pair.found.states
            _require_unchanged("recurrent", "an earlier block's", old, new, num_left)


def _check_parked(burst: list[Record]) -> None:
    first, whose = burst[0], "a parked row's"
    for record in burst[1:]:
        _require_unchanged("KV of", whose, first.kv, record.kv, None)
        _require_unchanged("recurrent", whose, first.states, record.states, None)
        num_tokens = torch.tensor(len(record.token_ids))
        require_equal("a parked row's number of tokens", num_tokens, 0 * num_tokens)


def _require_unchanged(
    kind: str,
    whose: str,
    before: dict[str, torch.Tensor],
    after: dict[str, torch.Tensor],
    num_rows: int | None,
) -> None:
    for name in before:
        old, new = (each[name][:num_rows].view(torch.uint8) for each in (before, after))
        if not torch.equal(old, new):
            raise MismatchError(f"{kind} {name}: the graph wrote to {whose}")


def _check_drafts(pairs: list[_Pair]) -> None:
    """Right tokens would hide a drafter that is never right."""
    is_same = torch.stack([p.found.drafts == p.expected.drafts for p in pairs])
    # A later draft is comparable only if those before it agree.
    follows_same = is_same.cumprod(dim=1)[:, :-1].bool()
    for name, agreed in (
        ("first", is_same[:, :1]),
        ("later", is_same[:, 1:][follows_same]),
    ):
        num_same, total = int(agreed.sum()), agreed.numel()
        if total >= _MIN_DRAFTS and num_same <= _MIN_AGREEMENT * total:
            raise MismatchError(f"drafts: {num_same} of {total} {name} ones are vLLM's")
