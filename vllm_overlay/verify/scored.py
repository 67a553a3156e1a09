"""The second pass: with the user's own kernels, stock scores the overlay's tokens."""

from collections import Counter
from typing import NamedTuple

from vllm_overlay.bench.logs import ServerError, blaming
from vllm_overlay.bench.server import Server
from vllm_overlay.verify.cases import make_cases
from vllm_overlay.verify.compare import (
    ROUNDING,
    Replies,
    deviations,
    first_difference,
    scoring_cases,
)
from vllm_overlay.verify.traffic import Reply, read_counts
from vllm_overlay.verify.verdict import Subject, ask, say_what_stock_refuses

_SPREADS = 2  # The overlay may stray this many times as far as stock does.


class Output(NamedTuple):
    replies: Replies
    counts: Counter[str]  # how much each counter grew


def collect(server: Server) -> Output:
    with blaming(server.log):
        before = read_counts(server)
        replies = ask(server, make_cases(), "every feature")
        return Output(replies, read_counts(server) - before)


def judge(ours: Output, stock: Server, subject: Subject) -> bool:
    cases, overlays, stocks = make_cases(), ours.replies, collect(stock).replies
    say_what_stock_refuses(stocks, stock.log)
    failed = [
        c for c in cases if type(overlays.get(c.name)) is not type(stocks.get(c.name))
    ]
    if difference := first_difference(failed, overlays, stocks, 0):
        return subject.report(difference)
    own_scores, scores = (
        ask(stock, scoring_cases(cases, replies), "scores")
        for replies in (stocks, overlays)
    )
    for name, reply in [*own_scores.items(), *scores.items()]:
        if not isinstance(reply, Reply):
            raise ServerError(f"Stock vLLM could not score {name}: {reply}", stock.log)

    spread = max(size for size, _ in deviations(cases, stocks, own_scores))
    tolerance = max(_SPREADS * spread, ROUNDING)
    found = list(deviations(cases, overlays, scores))
    print(
        f"  Over {len(found)} scores the overlay strays by up to "
        f"{max(size for size, _ in found):.2g} nats, and stock by {spread:.2g}. "
        f"The tolerance is {tolerance:.2g}."
    )
    for size, difference in found:
        if not size <= tolerance:
            return subject.report(difference)
    return subject.took_fast_path(ours.counts)
