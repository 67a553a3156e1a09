"""What both passes ask of a server's replies, and how they report a failure."""

import json
import shlex
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from vllm_overlay.bench.flags import without_secrets
from vllm_overlay.bench.logs import ServerError, excerpt
from vllm_overlay.bench.server import Server, Setup
from vllm_overlay.bench.waiting import progress
from vllm_overlay.verify.cases import Case
from vllm_overlay.verify.compare import Difference, Replies
from vllm_overlay.verify.traffic import NO_REPLY, Reply, send


class Subject(NamedTuple):
    """The overlay's server, for pointing the user at a failure."""

    model: str
    setup: Setup
    log: Path

    def fail(self, why: str) -> bool:
        print(f"  {why}", excerpt(self.log), sep="\n")
        return False

    def report(self, difference: Difference) -> bool:
        case, what = difference
        env = [f"{k}={v}" for k, v in self.setup.env.items() if k != "VLLM_OVERLAY"]
        start = [*env, "vllm", "serve", self.model, *without_secrets(self.setup.flags)]
        url = "localhost:8000/v1/completions"
        return self.fail(
            f"Request {case.name} differs: {what}.\n"
            "  Send it with and without VLLM_OVERLAY=0. It ran beside the others, "
            f"which may matter.\n    {shlex.join(start)}\n"
            f"    {shlex.join(['curl', url, '--json', json.dumps(case.body)])}"
        )

    def took_fast_path(self, counts: Counter[str]) -> bool:
        total = counts["graph"] + counts["stock"]
        share = counts["graph"] / max(total, 1)
        print(f"  {share:.0%} of {total} steps took the fast path.")
        return counts["graph"] > 0 or self.fail(
            "So nothing was verified. `vllm serve` logs the reason at start-up."
        )


def ask(server: Server, cases: list[Case], purpose: str) -> dict[str, Reply | str]:
    """Sends the cases. A refusal is a reply, but silence is an error."""
    progress(f"{server.log.stem}: sending {len(cases)} for {purpose}")
    replies = send(server, cases)
    for name, reply in replies.items():
        if isinstance(reply, str) and reply.startswith(NO_REPLY):
            raise ServerError(f"{server.log.stem} gave {name} {reply}", server.log)
    return replies


def say_what_stock_refuses(replies: Replies, log: Path) -> None:
    refusals = {name: why for name, why in replies.items() if isinstance(why, str)}
    if len(refusals) > len(replies) / 2:
        why = refusals.popitem()[1]
        raise ServerError(f"Stock vLLM refuses most requests: {why}", log)
    if refusals:
        print(f"  Stock refuses {', '.join(refusals)}, so the overlay must too.")
