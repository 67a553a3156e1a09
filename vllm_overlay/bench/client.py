"""Sends requests from several processes, and times the chunks."""

import asyncio
import itertools
import json
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.bench.workloads import Body
from vllm_overlay.errors import OverlayError

_PROCESSES = multiprocessing.get_context("spawn")
_STREAMS_PER_PROCESS = 32
_MAX_PROCESSES = max((os.cpu_count() or 1) // 2, 1)  # The server needs the rest.
_HEAD_START_SECONDS = 0.1  # for handing the requests out


@dataclass(frozen=True)
class Sample:
    """One run of one workload."""

    tokens: int
    seconds: float
    first_token_ms: float  # median
    gap_ms: float  # median, between chunks
    gap_p99_ms: float
    client_load: float  # CPU share of the busiest client process


class _Request(NamedTuple):
    path: str
    payload: bytes
    due: float

    @classmethod
    def make(cls, body: Body, due: float) -> "_Request":
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return cls(path, json.dumps(body).encode(), due)


class _Stream(NamedTuple):
    sent: float
    chunks: list[float]  # when each arrived
    tokens: int


class Client(ProcessPoolExecutor):
    def __init__(self) -> None:
        super().__init__(_MAX_PROCESSES, _PROCESSES)

    def measure(
        self,
        url: str,
        deadline: Deadline,
        bodies: list[Body],
        concurrency: int,
        arrivals: list[float] | None = None,
    ) -> Sample:
        """With `arrivals`, each is sent at its time, however many are in flight."""
        count = min(math.ceil(concurrency / _STREAMS_PER_PROCESS), _MAX_PROCESSES)
        # The monotonic clock is the same in every process.
        start = time.monotonic() + _HEAD_START_SECONDS
        due = [start + at for at in arrivals or [0] * len(bodies)]
        requests = list(map(_Request.make, bodies, due))
        lanes = range(len(bodies) if arrivals else concurrency)
        futures = [
            self.submit(
                _send_share, url, deadline, requests[i::count], len(lanes[i::count])
            )
            for i in range(count)
        ]
        shares, loads = zip(*(future.result() for future in futures))
        streams: list[_Stream] = list(itertools.chain(*shares))
        gaps = sorted(
            b - a for s in streams for a, b in itertools.pairwise(s.chunks)
        ) or [0.0]
        return Sample(
            tokens=sum(s.tokens for s in streams),
            seconds=max(s.chunks[-1] for s in streams) - min(s.sent for s in streams),
            first_token_ms=1000
            * statistics.median(s.chunks[0] - s.sent for s in streams),
            gap_ms=1000 * statistics.median(gaps),
            gap_p99_ms=1000 * gaps[int(0.99 * len(gaps))],
            client_load=max(loads),
        )


def _send_share(
    url: str, deadline: Deadline, requests: list[_Request], concurrency: int
) -> tuple[list[_Stream], float]:
    cpu, wall = time.process_time(), time.monotonic()
    try:
        sending = _send_all(url, deadline, iter(requests), concurrency)
        streams = asyncio.run(asyncio.wait_for(sending, deadline.left()))
    except TimeoutError:
        raise TimeoutError from None  # aiohttp's own may not survive pickling.
    except aiohttp.ClientError as error:
        raise OverlayError(f"A request failed: {error}") from None
    return streams, (time.process_time() - cpu) / (time.monotonic() - wall)


async def _send_all(
    url: str, deadline: Deadline, requests: Iterator[_Request], concurrency: int
) -> list[_Stream]:
    async with aiohttp.ClientSession(
        url,
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Content-Type": "application/json"},
        timeout=aiohttp.ClientTimeout(sock_read=deadline.answer_seconds),
        read_bufsize=1 << 20,  # A chunk with logprobs is a long line.
    ) as session:

        async def one_at_a_time() -> list[_Stream]:
            return [await _send(session, request) for request in requests]

        lanes = await asyncio.gather(*(one_at_a_time() for _ in range(concurrency)))
    return list(itertools.chain(*lanes))


async def _send(session: aiohttp.ClientSession, request: _Request) -> _Stream:
    """Only the usage event is parsed, to keep the client cheap."""
    await asyncio.sleep(request.due - time.monotonic())
    sent, chunks, tokens = time.monotonic(), [], 0
    async with session.post(request.path, data=request.payload) as response:
        if not response.ok:
            raise OverlayError(f"The server refused a request: {await response.text()}")
        if response.content_type == "application/json":
            text, arrived = await response.read(), time.monotonic()
            usage = json.loads(text)["usage"]
            return _Stream(sent, [arrived], usage["completion_tokens"])
        async for line in response.content:
            if line.startswith(b'data: {"error"'):
                raise OverlayError(f"A request failed: {line.decode()}")
            if b'"choices":[]' in line:
                tokens = json.loads(line.removeprefix(b"data:"))["usage"][
                    "completion_tokens"
                ]
            elif line.startswith(b"data: {"):
                chunks.append(time.monotonic())
    if not tokens:
        raise OverlayError("A stream ended without its tokens.")
    return _Stream(sent, chunks, tokens)
