"""The check's parts, most valuable first. Listing them needs no dependency."""

from typing import Literal, NamedTuple

TOTAL_MINUTES = 25
# A part is stopped after this long. Stopping its servers leaves it within nine minutes.
PART_LIMIT_MINUTES = 8.4
# What runs while the servers start is stopped after this long, to leave time for them.
BESIDE_LIMIT_MINUTES = 5

Check = Literal["equality", "speculation", "cuda-tests", "model-tests"]


class Part(NamedTuple):
    minutes: float  # Its share of the total. It drops repeats to keep to this.
    deployments: tuple[str, ...]  # of the suite; they share their servers
    beside: Check | None = None  # runs while the servers start
    is_scored: bool = False  # by the second pass of `verify`
    times_start_up: bool = False  # in place of the workloads
    cache_size: str | None = None  # of each server, if not counted from the workloads


PARTS = {
    "speed": Part(7, ("qwen3-0.6b", "latency"), "equality", is_scored=True),
    "drafts": Part(5, ("qwen3-1.7b-eagle3",), "speculation"),
    "defaults": Part(5, ("qwen3-1.7b-eagle3",), "cuda-tests", times_start_up=True),
    "large": Part(4.5, ("llama3-8b",)),
    "large-drafts": Part(3.5, ("llama3-8b-eagle3",)),
}
DEFAULT_PARTS = [*PARTS]
# These do not fit in the total, and run only when named.
PARTS |= {
    "hybrid": Part(8, ("qwen3.5-0.8b", "images"), "model-tests", cache_size="18G"),
    "tools": Part(4, ("tools",)),
}
