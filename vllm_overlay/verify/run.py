"""Starts stock and the overlay in turn, for each of the two passes."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence

from vllm_overlay.bench.server import check_flags, serve, without_secrets
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings
from vllm_overlay.verify.cases import Case, make_cases
from vllm_overlay.verify.compare import (
    Difference,
    Replies,
    deviations,
    first_difference,
    scoring_cases,
)
from vllm_overlay.verify.traffic import Reply, read_counts, send

_STOCK, _OVERLAY = {"VLLM_OVERLAY": "0"}, {"VLLM_OVERLAY": "strict"}
# Too small for all the requests at once, with the longest context that still fits.
_SMALL_CACHE = ["--num-gpu-blocks-override=24", "--max-model-len=-1"]
_ROUNDING = 2e-3  # nats; the host platform's matrix products depend on the batch
_SPREADS = 2  # The overlay may stray this many times as far as stock does.


def run_verify(model: str, flags: Sequence[str], only_pass: int | None) -> bool:
    check_flags(flags)
    cases = make_cases()
    passed = (only_pass == 2 or _exact_pass(model, flags, cases, not only_pass)) and (
        only_pass == 1 or _scored_pass(model, flags, cases)
    )
    print("PASSED" if passed else "FAILED")
    return passed


def _exact_pass(
    model: str, flags: Sequence[str], cases: list[Case], may_skip: bool
) -> bool:
    print(
        "Pass 1: exact, under VLLM_BATCH_INVARIANT=1, with a small KV cache.",
        flush=True,
    )
    settings, flags = read_settings(), [*flags, *_SMALL_CACHE]
    env = {"VLLM_BATCH_INVARIANT": "1", "VLLM_OVERLAY_STEPS": str(settings.steps or 4)}
    try:
        with serve(model, flags, env | _STOCK) as server:
            stock, counts = send(server, cases), read_counts(server)
    except OverlayError as error:
        if not may_skip:
            raise
        causes = [line for line in str(error).splitlines() if "Error: " in line]
        print("  Skipped: stock vLLM does not start in batch-invariant mode.")
        print(*(f"  {cause}" for cause in causes[:1]), sep="\n")
        return True
    _say_what_stock_refuses(stock)
    compared = cases
    if "vllm:spec_decode_num_drafts_total" in counts:
        print("  With speculation, only greedy requests must be the same.")
        compared = [case for case in cases if case.is_greedy]

    with serve(model, flags, env | _OVERLAY) as server:
        overlay = send(server, cases)
        tolerance = _ROUNDING if settings.on_host else 0
        if difference := first_difference(compared, overlay, stock, tolerance):
            return _report(difference, model, flags, env)
        counts = read_counts(server)
    print(
        f"  {len(compared)} requests are the same, with logprobs within {tolerance}, "
        f"through {counts['vllm:num_preemptions_total']} preemptions."
    )
    return _took_fast_path(counts)


def _scored_pass(model: str, flags: Sequence[str], cases: list[Case]) -> bool:
    print("Pass 2: your settings, scored by stock's prompt logprobs.", flush=True)
    with serve(model, flags, _OVERLAY) as server:
        overlay = send(server, cases)
        counts = read_counts(server)
    with serve(model, flags, _STOCK) as server:
        stock = send(server, cases)
        own_scores, scores = (
            send(server, scoring_cases(cases, replies)) for replies in (stock, overlay)
        )
    _say_what_stock_refuses(stock)
    for name, reply in (own_scores | scores).items():
        if not isinstance(reply, Reply):
            raise OverlayError(f"Stock vLLM could not score {name}: {reply}")
    failed = [
        c for c in cases if type(overlay.get(c.name)) is not type(stock.get(c.name))
    ]
    if difference := first_difference(failed, overlay, stock, 0):
        return _report(difference, model, flags, {})

    spread = max(size for size, _ in deviations(cases, stock, own_scores))
    tolerance = max(_SPREADS * spread, _ROUNDING)
    found = list(deviations(cases, overlay, scores))
    print(
        f"  Over {len(found)} scores the overlay strays by up to "
        f"{max(size for size, _ in found):.2g} nats, and stock by {spread:.2g}. "
        f"The tolerance is {tolerance:.2g}."
    )
    for size, difference in found:
        if not size <= tolerance:
            return _report(difference, model, flags, {})
    return _took_fast_path(counts)


def _say_what_stock_refuses(replies: Replies) -> None:
    refusals = {name: why for name, why in replies.items() if isinstance(why, str)}
    if len(refusals) > len(replies) / 2:
        raise OverlayError(f"Stock vLLM refuses most requests: {refusals.popitem()[1]}")
    if refusals:
        print(f"  Stock refuses {', '.join(refusals)}, so the overlay must too.")


def _took_fast_path(counts: Counter[str]) -> bool:
    total = counts["graph"] + counts["stock"]
    print(
        f"  {counts['graph'] / max(total, 1):.0%} of {total} steps took the fast path."
    )
    if not counts["graph"]:
        print("  So nothing was verified. `vllm serve` logs the reason at start-up.")
    return counts["graph"] > 0


def _report(
    difference: Difference, model: str, flags: Sequence[str], env: dict[str, str]
) -> bool:
    case, what = difference
    start = [*map("=".join, env.items()), "vllm", "serve", model, *flags]
    request = ["curl", "localhost:8000/v1/completions", "--json", json.dumps(case.body)]
    print(
        f"  Request {case.name} differs: {what}.\n"
        "  Send it with and without VLLM_OVERLAY=0. It ran beside the others, which "
        "may matter.",
        *map(shlex.join, (without_secrets(start), request)),
        sep="\n    ",
    )
    return False
