"""Extends the step that vLLM scheduled into a turn. Nothing here changes any state."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from vllm_overlay.plan import Capabilities, Plan, SamplerKind, Segment
from vllm_overlay.reasons import Reason, first_unmet
from vllm_overlay.support import SamplerOrReason


class ScheduledStep(NamedTuple):
    """What planning needs to know of the step that vLLM's scheduler chose."""

    req_ids: Collection[str]
    least_samplers: Mapping[str, SamplerOrReason]  # for at least those requests
    # The requests that sample in it, and how many more steps each could run after it.
    steps_left: dict[str, int]
    prompt_ids: list[str]  # These compute a part of their prompt in it.
    num_tokens: int
    is_plain_decode: bool  # Every request has one new token, and all its drafts.
    wants_prompt_logprobs: bool
    has_media: bool  # One of those prompts has media or embeddings.


class Pace(NamedTuple):
    """The steps in a turn."""

    usual: int
    beside_vllm: int  # while a request on vLLM's path gets only the first of them


class _Sampler(NamedTuple):
    kind: SamplerKind
    num_logprobs: int


def plan_turn(step: ScheduledStep, capabilities: Capabilities, pace: Pace) -> Plan:
    rows, early_ids, num_steps = step.steps_left, step.prompt_ids, pace.usual
    first = later = _choose_sampler(step, rows, capabilities)
    if not step.is_plain_decode:
        first = _why_prompts_are_stock(step, capabilities) or _choose_sampler(
            step, step.req_ids, capabilities
        )
    if isinstance(later, str):
        # The burst goes on without the rows that no graph serves.
        rows, num_steps = _rows_with_graphs(step, capabilities), pace.beside_vllm
        early_ids = early_ids + [id_ for id_ in step.steps_left if id_ not in rows]
        later = _choose_sampler(step, rows, capabilities)
    assert first is not None

    later_steps = [min(steps, num_steps - 1) for steps in rows.values()]
    if step.is_plain_decode and isinstance(first, _Sampler):
        all_steps = [steps + 1 for steps in later_steps]
        return Plan((Segment(list(rows), all_steps, *first, is_burst=True),))

    batch = list(step.req_ids), [1] * len(step.req_ids)
    reason = first if isinstance(first, str) else None
    opening = (
        Segment(*batch, None) if isinstance(first, str) else Segment(*batch, *first)
    )
    if not isinstance(later, _Sampler) or not any(later_steps):
        return Plan((opening,), reason)
    burst = Segment(list(rows), later_steps, *later, is_burst=True)
    early = tuple(id_ for id_ in dict.fromkeys(early_ids) if id_ in step.steps_left)
    return Plan((opening, burst), reason, early)


def _choose_sampler(
    step: ScheduledStep, req_ids: Collection[str], capabilities: Capabilities
) -> _Sampler | str | None:
    """The cheapest sampling graph for these requests, or why there is none."""
    if not req_ids:
        return None
    least = set(map(step.least_samplers.__getitem__, req_ids))
    return _cheapest(least, len(req_ids), capabilities)


def _cheapest(
    least: Collection[SamplerOrReason], num_rows: int, capabilities: Capabilities
) -> _Sampler | str:
    if capabilities.why_none:
        return capabilities.why_none
    kinds = [each for each in least if isinstance(each, SamplerKind)]
    if len(kinds) < len(least):
        return min(each for each in least if isinstance(each, Reason))
    if num_rows > capabilities.max_rows:
        return Reason.BATCH_SIZE
    wanted = SamplerKind(
        max(kind.processing for kind in kinds), max(kind.num_logprobs for kind in kinds)
    )
    for kind in capabilities.kinds:
        if kind.covers(wanted):
            return _Sampler(kind, wanted.num_logprobs)
    failed = any(kind.covers(wanted) for kind in capabilities.failed)
    return Reason.SELF_CHECK if failed else Reason.MANY_LOGPROBS


def _rows_with_graphs(
    step: ScheduledStep, capabilities: Capabilities
) -> dict[str, int]:
    least = step.least_samplers
    served = {
        each
        for each in set(map(least.__getitem__, step.steps_left))
        if isinstance(_cheapest([each], 1, capabilities), _Sampler)
    }
    return {
        id_: steps for id_, steps in step.steps_left.items() if least[id_] in served
    }


def _why_prompts_are_stock(
    step: ScheduledStep, capabilities: Capabilities
) -> str | None:
    """What a step that is no plain decode needs, beyond a sampler."""
    return capabilities.why_none or first_unmet(
        multimodal=not step.has_media,
        prompt_logprobs=not step.wants_prompt_logprobs,
        no_ragged_graphs=capabilities.max_tokens,
        num_tokens=step.num_tokens <= capabilities.max_tokens,
    )
