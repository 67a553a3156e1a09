"""The kinds of sampling graph. A graph serves only what it was captured with."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

NO_LOGPROBS = -1
MAX_LOGPROBS = 20  # vLLM's default limit


class Processing(enum.IntEnum):
    """Each level includes those below it."""

    NONE = 0  # a temperature of 0 or 1
    TEMPERATURE = 1
    TOP_K_TOP_P = 2
    ALL = 3  # min-p, penalties, logit bias, allowed ids, bad words and min_tokens


class SamplerKind(NamedTuple):
    processing: Processing
    num_logprobs: int

    def covers(self, other: "SamplerKind") -> bool:
        return (
            self.processing >= other.processing
            and self.num_logprobs >= other.num_logprobs
        )

    def __str__(self) -> str:
        logprobs = f"+logprobs{self.num_logprobs}" * (self.num_logprobs != NO_LOGPROBS)
        return self.processing.name.lower() + logprobs


class Sampling(NamedTuple):
    kind: SamplerKind
    num_logprobs: int  # wanted, where that kind may compute more


def all_kinds(max_logprobs: int, has_drafts: bool) -> list[SamplerKind]:
    """Cheapest first."""
    widths = sorted({NO_LOGPROBS, 0, min(max_logprobs, MAX_LOGPROBS)})
    _, *levels = Processing
    kinds = [SamplerKind(level, width) for width in widths for level in levels]
    # Only with drafts does temperature cost a pass over the logits.
    return [SamplerKind(Processing.NONE, NO_LOGPROBS)] * has_drafts + kinds


@dataclass(frozen=True)
class Capabilities:
    """What a worker captured and checked at start-up."""

    max_rows: int = 0
    max_tokens: int = 0  # in a step with prompts, or 0 with no ragged graphs
    kinds: tuple[SamplerKind, ...] = ()
    failed: tuple[SamplerKind, ...] = ()
    why_none: str | None = None

    @classmethod
    def shared_by(cls, ranks: Sequence["Capabilities"]) -> "Capabilities":
        failed = sorted({kind for rank in ranks for kind in rank.failed})
        kinds = tuple(kind for kind in ranks[0].kinds if kind not in failed)
        why_none = next((rank.why_none for rank in ranks if rank.why_none), None)
        return cls(
            min(rank.max_rows for rank in ranks),
            min(rank.max_tokens for rank in ranks),
            kinds,
            tuple(failed),
            why_none or (None if kinds else "self_check"),
        )
