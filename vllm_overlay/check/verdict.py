"""What the check found, as JSON and in words."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_overlay.reasons import Reason

# Stock vLLM's host takes about this long for a decode step, at any size of model.
HOST_STEP_MS = 2.0


class Objection(NamedTuple):
    reason: str  # its label in the log and the metrics
    meaning: str
    remedy: str = ""

    @classmethod
    def of(cls, reason: Reason) -> "Objection":
        return cls(reason.value, reason.meaning, reason.remedy)


@dataclass(frozen=True)
class Verdict:
    model: str
    device: str | None = None
    bursts: bool = False
    prompt_graphs: bool = False
    reasons: tuple[Objection, ...] = ()
    decided_at_start_up: tuple[str, ...] = ()
    active_weight_bytes: int | None = None  # that one GPU reads for one token
    weight_read_ms: float | None = None  # the least that its memory allows for that

    @property
    def small_enough(self) -> bool | None:
        ms = self.weight_read_ms
        return None if ms is None else ms <= HOST_STEP_MS

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "reasons": [each._asdict() for each in self.reasons],
            "small_enough": self.small_enough,
        }

    def lines(self) -> Iterator[str]:
        yield self.model + (f" on {self.device}" if self.device else "")
        yield f"Bursts: {'on' if self.bursts else 'off'}"
        yield f"Prompt graphs: {'on' if self.prompt_graphs else 'off'}"
        if self.reasons:
            yield "\nReasons:"
        for reason, meaning, remedy in self.reasons:
            yield f"  {reason}: {meaning}"
            if remedy:
                yield f"    What you can do: {remedy}"
        if self.active_weight_bytes is not None:
            gigabytes = self.active_weight_bytes / 1e9
            yield f"\nEach GPU reads {gigabytes:.1f} GB of weights for a token."
            yield self._gain()
        if self.decided_at_start_up:
            yield "\nOnly start-up can decide:"
        yield from (f"  {each}" for each in self.decided_at_start_up)

    def _gain(self) -> str:
        if self.weight_read_ms is None:
            return "Whether that is small enough to gain depends on the GPU."
        time = (
            f"That takes this GPU at least {self.weight_read_ms:.1f} ms, and stock "
            f"vLLM's host needs about {HOST_STEP_MS:.0f} ms for a step."
        )
        if self.small_enough:
            return f"{time} The model is small enough to gain."
        return (
            f"{time} The GPU is the limit, so expect a gain only with hundreds of "
            "requests, structured output or many short prompts."
        )
