"""Sends the cases to a server all at once, and collects what comes back."""

import asyncio
import re
from collections import Counter
from typing import Any, NamedTuple

import aiohttp

from vllm_overlay.bench.server import Server
from vllm_overlay.bench.waiting import HEARTBEAT_SECONDS, progress
from vllm_overlay.bench.workloads import Body
from vllm_overlay.verify.cases import Case

NO_REPLY = "no reply"
# What differs between two of the same error: xgrammar's time stamp, and a request's id
_INCIDENTAL = re.compile(r"\[\d\d:\d\d:\d\d\] |cmpl-[0-9a-f-]+")


class Choice(NamedTuple):
    token_ids: list[int]
    finish: tuple[str, Any]  # finish reason and stop reason
    logprobs: list[float]  # of each token, if asked for
    top_logprobs: list[list[float]]


class Reply(NamedTuple):
    choices: list[Choice]
    usage: tuple[int, int]  # prompt and completion tokens
    # For each prompt token but the first: its logprob, and the likeliest token's.
    scores: list[tuple[float, float]]


def send(server: Server, cases: list[Case]) -> dict[str, Reply | str]:
    """Each case's reply or error, unless it aborts."""

    async def send_all() -> list[Reply | str | None]:
        timeout = aiohttp.ClientTimeout(total=server.deadline.for_answer())
        async with aiohttp.ClientSession(server.url, timeout=timeout) as session:
            tasks = [asyncio.create_task(_send(session, case)) for case in cases]
            while left := (await asyncio.wait(tasks, timeout=HEARTBEAT_SECONDS))[1]:
                done = len(tasks) - len(left)
                progress(f"{server.log.stem}: {done} of {len(tasks)} replies")
            return [task.result() for task in tasks]

    if not cases:
        return {}

    replies = zip(cases, asyncio.run(send_all()))
    return {case.name: reply for case, reply in replies if reply is not None}


async def _send(session: aiohttp.ClientSession, case: Case) -> Reply | str | None:
    body = case.body | {"stream": case.aborts}
    try:
        async with session.post("/v1/completions", json=body) as response:
            if not response.ok:
                message = _INCIDENTAL.sub("", await response.text())
                return f"HTTP {response.status}: {message}"
            if not case.aborts:
                return _parse(case.body, await response.json())
            await response.content.readline()
            response.close()
    except (aiohttp.ClientError, TimeoutError) as error:
        return f"{NO_REPLY}: {error!r}"
    return None


def _parse(body: Body, reply: Any) -> Reply:
    choices = []
    for choice in sorted(reply["choices"], key=lambda choice: choice["index"]):
        logprobs = choice["logprobs"] or {"token_logprobs": [], "top_logprobs": []}
        choices.append(
            Choice(
                choice["token_ids"],
                (choice["finish_reason"], choice["stop_reason"]),
                logprobs["token_logprobs"],
                [_likeliest(top, body["logprobs"]) for top in logprobs["top_logprobs"]],
            )
        )
    positions = reply["choices"][0]["prompt_logprobs"] or []
    scores = [
        (top[str(token_id)]["logprob"], max(entry["logprob"] for entry in top.values()))
        for token_id, top in zip(body["prompt"][1:], positions[1:])
    ]
    usage = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
    return Reply(choices, usage, scores)


def _likeliest(top: dict[str, float], count: int) -> list[float]:
    """Tokens that tie may come in any order, so only the values can be compared.

    The sampled token is in `top` too, as an extra entry unless it made the cut.
    """
    return sorted(top.values(), reverse=True)[:count]


def read_counts(server: Server) -> Counter[str]:
    """Counters by name, and the overlay's steps by path."""
    counts: Counter[str] = Counter()
    for name, labels, value, *_ in server.samples():
        if name.endswith("_total"):
            key = labels["path"] if name == "vllm_overlay_steps_total" else name
            counts[key] += int(value)
    return counts
