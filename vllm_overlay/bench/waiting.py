"""Gives every wait a deadline, and a sign of life."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

HEARTBEAT_SECONDS = 20
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Deadline:
    start_seconds: float = 1800  # for a server to become ready
    answer_seconds: float = 1800  # for it to send anything in reply
    end: float = math.inf  # of all waits, on the monotonic clock

    def left(self, at_most: float = math.inf) -> float:
        """Never 0, which some libraries take for no limit."""
        return max(min(self.end - time.monotonic(), at_most), 0.001)

    def for_start(self) -> float:
        return self.left(self.start_seconds)

    def for_answer(self) -> float:
        return self.left(self.answer_seconds)


def progress(message: str) -> None:
    print(time.strftime("%H:%M:%S"), message, file=sys.stderr, flush=True)


def poll(seconds: float, describe: Callable[[], str]) -> Iterator[None]:
    """Yields until the time is up, and now and then says what is going on."""
    start = spoke = time.monotonic()
    yield
    while (now := time.monotonic()) < start + seconds:
        if now > spoke + HEARTBEAT_SECONDS:
            progress(f"after {now - start:.0f} s, {describe()}")
            spoke = now
        time.sleep(_POLL_SECONDS)
        yield
