"""What the scheduler and the workers tell each other about a turn."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_overlay.step.kinds import SamplerKind


class Burst(NamedTuple):
    """Decode steps that replay from graphs, with no host work between them."""

    req_ids: list[str]
    num_steps: int
    sampler: SamplerKind
    num_logprobs: int  # wanted, where the sampler may compute more
    # The scheduled step has prompts in it, so vLLM runs it, and the burst follows.
    # Otherwise the scheduled step is the burst's first.
    follows_prompts: bool


@dataclass(kw_only=True)
class Turn(SchedulerOutput):
    """The inherited fields describe the turn's first step."""

    burst: Burst
    # Tokens that each request computes in all steps, less those in `early_part`.
    num_tokens_to_settle: dict[str, int] = field(repr=False)


@dataclass(slots=True, kw_only=True)
class TurnOutput(ModelRunnerOutput):
    step_seconds: float  # the device's time for one step of this burst
    worker_seconds: float  # the host's time to launch a turn, averaged
