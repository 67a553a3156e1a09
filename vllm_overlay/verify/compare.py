"""Finds the first place where the overlay's replies are not stock's."""

from collections.abc import Iterator, Mapping
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from vllm_overlay.verify.cases import Case
from vllm_overlay.verify.traffic import Reply

Replies = Mapping[str, Reply | str]

ROUNDING = 2e-3  # nats; the host platform's matrix products depend on the batch

# Requests with none of these take the likeliest token at temperature 0.
_STEERING = {
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("allowed_token_ids", "bad_words", "min_tokens", "structured_outputs"),
}


class Difference(NamedTuple):
    case: Case
    what: str


def first_difference(
    cases: list[Case], overlay: Replies, stock: Replies, tolerance: float
) -> Difference | None:
    for case in cases:
        found, wanted = overlay.get(case.name), stock.get(case.name)
        if isinstance(found, Reply) and isinstance(wanted, Reply):
            if what := next(_differences(found, wanted, tolerance), None):
                return Difference(case, what)
        elif found != wanted:
            return Difference(case, f"the overlay gave {found}, and stock {wanted}")
    return None


def _differences(found: Reply, wanted: Reply, tolerance: float) -> Iterator[str]:
    def compare(name: str, ours: Any, theirs: Any) -> Iterator[str]:
        for index, (a, b) in enumerate(zip_longest(ours, theirs)):
            are_floats = isinstance(a, float) and isinstance(b, float)
            if a != b and not (are_floats and abs(a - b) <= tolerance):
                yield f"{name}[{index}] is {a}, and stock's is {b}"

    for ours, theirs in zip(found.choices, wanted.choices, strict=True):
        yield from compare("token_ids", ours.token_ids, theirs.token_ids)
        yield from compare("finish", ours.finish, theirs.finish)
        yield from compare("logprobs", ours.logprobs, theirs.logprobs)
        yield from compare(
            "top_logprobs", chain(*ours.top_logprobs), chain(*theirs.top_logprobs)
        )
    yield from compare("usage", found.usage, wanted.usage)
    yield from compare("prompt_logprobs", chain(*found.scores), chain(*wanted.scores))


def scoring_cases(cases: list[Case], replies: Replies) -> list[Case]:
    """Each choice as a prompt, whose logprobs stock computes in one pass."""
    return [
        Case(
            f"{case.name}/{index}",
            {
                "prompt": case.body["prompt"] + choice.token_ids,
                "max_tokens": 1,
                "prompt_logprobs": 1,
            },
        )
        for case in cases
        # A mask changes the logprobs that are reported.
        if isinstance(reply := replies.get(case.name), Reply)
        and "structured_outputs" not in case.body
        for index, choice in enumerate(reply.choices)
    ]


def deviations(
    cases: list[Case], replies: Replies, scored: Replies
) -> Iterator[tuple[float, Difference]]:
    """How far each token is from its score, in nats."""
    for case in cases:
        if not isinstance(reply := replies.get(case.name), Reply):
            continue
        takes_likeliest = case.is_greedy and _STEERING.isdisjoint(case.body)
        for index, choice in enumerate(reply.choices):
            if not isinstance(scoring := scored.get(f"{case.name}/{index}"), Reply):
                continue
            scores = scoring.scores[len(case.body["prompt"]) - 1 :]
            for at, (logprob, (score, _)) in enumerate(zip(choice.logprobs, scores)):
                what = f"logprobs[{at}] is {logprob}, and stock scores it {score}"
                yield abs(logprob - score), Difference(case, what)
            for at, (score, best) in enumerate(scores if takes_likeliest else ()):
                what = (
                    f"token_ids[{at}] is {best - score:.3g} nats short of the likeliest"
                )
                yield best - score, Difference(case, what)
