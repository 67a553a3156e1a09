"""The first pass: under batch invariance, the overlay's replies must be stock's."""

import json
from collections import Counter
from typing import NamedTuple

from vllm_overlay.bench.logs import blaming
from vllm_overlay.bench.server import Server
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings
from vllm_overlay.verify.cases import (
    Case,
    make_cache_hit,
    make_cases,
    make_crowd,
    make_drafted,
)
from vllm_overlay.verify.compare import ROUNDING, Replies, first_difference
from vllm_overlay.verify.traffic import Reply, read_counts
from vllm_overlay.verify.verdict import Subject, ask

_DRAFTS = "vllm:spec_decode_num_draft_tokens_total"
_ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
_ACCEPTANCE_TOLERANCE = 0.05  # Timing moves a few drafts, at a request's two ends.
_DRAFTING = "drafts"

Waves = dict[str, list[Case]]  # by purpose; each is sent once the last has ended


class Plan(NamedTuple):
    waves: Waves
    caches_prefixes: bool

    @property
    def has_drafts(self) -> bool:
        return _DRAFTING in self.waves

    @property
    def cases(self) -> list[Case]:
        return [case for wave in self.waves.values() for case in wave]


class Outcome(NamedTuple):
    replies: Replies
    counts: dict[str, Counter[str]]  # how much each counter grew, by wave

    @property
    def total(self) -> Counter[str]:
        return sum(self.counts.values(), Counter())


def make_plan(stock: Server) -> Plan:
    """The requests are sized by the cache that vLLM made."""
    with blaming(stock.log):
        cache, has_drafts = stock.cache_config(), _DRAFTS in read_counts(stock)
        max_len = json.loads(stock.request("/v1/models"))["data"][0]["max_model_len"]
    block_size, tokens = int(cache["block_size"]), int(cache["kv_cache_size_tokens"])
    fill, hit = make_cache_hit(block_size)
    waves = {_DRAFTING: make_drafted()} if has_drafts else {}
    waves |= {
        "every feature": make_cases(),
        "a preemption": make_crowd(tokens, block_size, max_len, has_drafts),
        "the prefix cache": [fill],
        "a cache hit": [hit],
    }
    return Plan(waves, cache["enable_prefix_caching"] == "True")


def run_plan(server: Server, plan: Plan) -> Outcome:
    replies, counts = {}, {}
    with blaming(server.log):
        for purpose, cases in plan.waves.items():
            before = read_counts(server)
            replies.update(ask(server, cases, purpose))
            counts[purpose] = read_counts(server) - before
    return Outcome(replies, counts)


def judge(plan: Plan, ours: Outcome, stocks: Outcome, subject: Subject) -> bool:
    compared = [case for case in plan.cases if not case.aborts]
    if plan.has_drafts:
        print("  With speculation, only greedy requests must be the same.")
        compared = [case for case in compared if case.is_greedy]
    tolerance = ROUNDING if read_settings().on_host else 0
    if found := first_difference(compared, ours.replies, stocks.replies, tolerance):
        return subject.report(found)
    events = _count_events(plan, ours)
    print(
        f"  {len(compared)} requests are the same, with logprobs within {tolerance}.\n"
        f"  They include {', '.join(f'{name}: {n}' for name, n in events.items())}."
    )
    if plan.has_drafts and not _accepts_as_stock_does(ours, stocks):
        return subject.fail("Stock and the overlay accept different shares of drafts.")
    if not subject.took_fast_path(ours.total):
        return False
    if missing := [name for name, count in events.items() if not count]:
        raise OverlayError(
            f"The first pass could not bring about {' or '.join(missing)} with this "
            "model and these flags, so it has not covered them. Preemption needs "
            "--max-num-seqs of 2 or more. `--only-pass 2` runs the rest."
        )
    return True


def _count_events(plan: Plan, outcome: Outcome) -> dict[str, int]:
    """What this pass claims to cover, and how often each happened."""
    replies = [reply for reply in outcome.replies.values() if isinstance(reply, Reply)]
    stops = Counter(type(choice.finish[1]) for r in replies for choice in r.choices)
    total = outcome.total
    # vLLM counts no aborts, only the requests that ran to their end.
    num_begun = stops.total() + sum(case.aborts for case in plan.cases)
    events = {
        "preemptions": total["vllm:num_preemptions_total"],
        "aborts": num_begun - total["vllm:request_success_total"],
        "stop tokens": stops[int],
    }
    if isinstance(outcome.replies.get("forced-stop-string-1"), Reply):
        events["stop strings"] = stops[str]
    if plan.caches_prefixes:
        events["cached tokens"] = total["vllm:prefix_cache_hits_total"]
    return events


def _accepts_as_stock_does(ours: Outcome, stocks: Outcome) -> bool:
    """The target corrects any draft, so right tokens say nothing of the drafter."""
    counts = ours.counts[_DRAFTING], stocks.counts[_DRAFTING]
    share, stocks_share = (c[_ACCEPTED] / max(c[_DRAFTS], 1) for c in counts)
    print(
        f"  The overlay accepts {share:.1%} of {counts[0][_DRAFTS]} drafts, and stock "
        f"{stocks_share:.1%} of {counts[1][_DRAFTS]}."
    )
    if stocks_share <= _ACCEPTANCE_TOLERANCE:
        print("  That is too few to show a fault in the drafter.")
    return abs(share - stocks_share) <= _ACCEPTANCE_TOLERANCE
