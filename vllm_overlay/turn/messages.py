"""What the scheduler and the workers tell each other about a turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_overlay.grammar.handover import Ticket
from vllm_overlay.step.kinds import Sampling


class Burst(NamedTuple):
    """Decode steps that replay from graphs, with no host work between them."""

    req_ids: list[str]
    num_steps: list[int]  # by request, unless it stops sooner
    sampling: Sampling


@dataclass(kw_only=True)
class Turn(SchedulerOutput):
    """The inherited fields describe the turn's first step."""

    # A first step that is not a plain decode opens the turn, and the burst follows it.
    # This is its sampling graph, or why vLLM runs it. None: it is the burst's first.
    opening: Sampling | str | None
    burst: Burst | None
    # Tokens that each request computes in all steps, less those in `early_part`.
    num_tokens_to_settle: dict[str, int] = field(repr=False)


@dataclass(slots=True, kw_only=True)
class TurnOutput(ModelRunnerOutput):
    """`num_verified_tokens_per_req` counts each row's first step. Every later step
    verifies the full number of drafts."""

    step_lens: list[list[int]] | None = None  # tokens from each step, with drafts
    step_seconds: float | None = None  # the device's time for one step of the burst
    worker_seconds: float | None = None  # the host's time to launch a turn, averaged
    # For a request whose grammar met an error: how many of all its output tokens stand.
    num_valid_tokens: dict[str, int] = field(default_factory=dict)
    compiled: Sequence[Ticket] = ()  # grammars that every rank now has
