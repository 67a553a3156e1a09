"""The `VLLM_OVERLAY*` environment variables."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

from vllm_overlay.errors import OverlayError

MAX_STEPS = 32  # in one turn
VARIABLES = (
    "VLLM_OVERLAY",
    "VLLM_OVERLAY_STEPS",
    "VLLM_OVERLAY_DEVICE",
    "VLLM_OVERLAY_METRICS",
)


class Address(NamedTuple):
    host: str
    port: int


@dataclass(frozen=True)
class Settings:
    enabled: bool
    strict: bool
    steps: int | None  # None: chosen as it runs
    on_host: bool
    metrics: Address | None  # where an engine under the Rust front end serves them


def read_settings() -> Settings:
    mode = _choose("VLLM_OVERLAY", ("1", "0", "strict"), "1, 0 or strict")
    steps = _choose(
        "VLLM_OVERLAY_STEPS",
        ("auto", *map(str, range(1, MAX_STEPS + 1))),
        f"auto or a whole number from 1 to {MAX_STEPS}",
    )
    device = _choose("VLLM_OVERLAY_DEVICE", ("auto", "host"), "auto or host")
    return Settings(
        enabled=mode != "0",
        strict=mode == "strict",
        steps=None if steps == "auto" else int(steps),
        on_host=device == "host",
        metrics=_address("VLLM_OVERLAY_METRICS"),
    )


def _address(name: str) -> Address | None:
    if not (value := os.environ.get(name, "").strip()):
        return None
    with contextlib.suppress(ValueError):
        parts = urlsplit(f"//{value}")
        if parts.netloc == value and parts.hostname and parts.port:
            return Address(parts.hostname, parts.port)
    raise OverlayError(
        f"{name}={os.environ[name]!r} is not valid. Use HOST:PORT, as in 0.0.0.0:9100."
    )


def _choose(name: str, choices: Sequence[str], description: str) -> str:
    """The first choice is the default."""
    value = os.environ.get(name, "").strip().lower() or choices[0]
    if value not in choices:
        raise OverlayError(
            f"{name}={os.environ[name]!r} is not valid. Use {description}."
        )
    return value
