"""The records that cross between the scheduler and its workers."""

import dataclasses
import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.structured_output.request import StructuredOutputRequest

NO_LOGPROBS = -1
MAX_LOGPROBS = 20  # vLLM's default limit
_STEP_FIELDS = [each.name for each in dataclasses.fields(SchedulerOutput)]


class Processing(enum.IntEnum):
    """What is done to the logits before sampling. Each level includes those below."""

    NONE = 0  # a temperature of 0 or 1
    TEMPERATURE = 1
    TOP_K_TOP_P = 2
    ALL = 3  # min-p, penalties, logit bias, allowed ids, bad words and min_tokens


class SamplerKind(NamedTuple):
    """Names a sampling graph, which serves only what it was captured with."""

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


@dataclass(frozen=True)
class Capabilities:
    """The graphs that the workers captured and checked, which bound every plan."""

    max_rows: int = 0
    max_tokens: int = 0  # in a step with prompts, or 0 with no ragged graphs
    kinds: tuple[SamplerKind, ...] = ()  # cheapest first
    failed: tuple[SamplerKind, ...] = ()
    why_none: str | None = None


class Segment(NamedTuple):
    """Steps that run back to back on one batch, with no host work between them."""

    req_ids: list[str]
    num_steps: list[int]  # by request, unless it stops sooner
    sampler: SamplerKind | None  # None: vLLM's own step
    num_logprobs: int = NO_LOGPROBS  # wanted, where the sampler may compute more
    # A burst has only decodes. Any other segment is the one step that vLLM scheduled.
    is_burst: bool = False


class Ticket(NamedTuple):
    """Names one handover. An aborted request's id may come back with a new grammar."""

    req_id: str
    serial: int


class Handover(NamedTuple):
    """A grammar, sent on arrival so that workers and engine compile it at once."""

    ticket: Ticket
    params: SamplingParams
    structured: StructuredOutputRequest
    is_shared: bool  # The worker is in the engine's process, and uses its grammar.


class Plan(NamedTuple):
    """What a turn runs: nothing, one step, a burst, or one step and then a burst."""

    segments: tuple[Segment, ...] = ()
    reason: str | None = None  # why the first segment is vLLM's own step, if it is
    # These get the first segment's tokens in an output of their own.
    early_req_ids: tuple[str, ...] = ()

    def later_steps(self) -> dict[str, int]:
        """How many steps each request runs after the one that vLLM scheduled."""
        if not self.segments or not (burst := self.segments[-1]).is_burst:
            return {}
        if len(self.segments) > 1:
            return dict(zip(burst.req_ids, burst.num_steps))
        return {id_: steps - 1 for id_, steps in zip(burst.req_ids, burst.num_steps)}


@dataclass(kw_only=True)
class Turn(SchedulerOutput):
    """One round trip to the workers. The inherited fields describe its first step."""

    plan: Plan
    handovers: Sequence[Handover] = ()

    @classmethod
    def of(
        cls, step: SchedulerOutput, plan: Plan, handovers: Sequence[Handover] = ()
    ) -> "Turn":
        fields = {name: getattr(step, name) for name in _STEP_FIELDS}
        return cls(**fields, plan=plan, handovers=handovers)


@dataclass(slots=True, kw_only=True)
class TurnOutput(ModelRunnerOutput):
    """The tokens of all of a turn's steps.

    `num_verified_tokens_per_req` counts each row's first step. Every later step
    verifies the full number of drafts.
    """

    step_lens: list[list[int]] | None = None  # tokens from each step, with drafts
    step_seconds: float | None = None  # the device's time for one step of the burst
    opening_seconds: float | None = None  # the same for a first step that is no burst
    worker_seconds: float | None = None  # the host's time to launch the turn
    mask_seconds: float | None = None  # and, with a grammar, its time in each step
    # For a request whose grammar met an error: how many of all its output tokens stand.
    num_valid_tokens: dict[str, int] = field(default_factory=dict)
    compiled: Sequence[Ticket] = ()  # grammars that every rank now has
