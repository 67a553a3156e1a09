"""What the scheduler and the workers tell each other about a turn."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput

from vllm_overlay.step.kinds import Sampling


class Burst(NamedTuple):
    """Decode steps that replay from graphs, with no host work between them."""

    req_ids: list[str]
    num_steps: int
    sampling: Sampling


@dataclass(kw_only=True)
class Turn(SchedulerOutput):
    """The inherited fields describe the turn's first step.

    If that has prompts in it, the burst follows it. Otherwise it is the burst's first.
    """

    is_graphed: bool  # the first step; vLLM runs it if not
    prompt_sampling: Sampling | None  # for a graphed first step with prompts
    burst: Burst | None
    # Tokens that each request computes in all steps, less those in `early_part`.
    num_tokens_to_settle: dict[str, int] = field(repr=False)


@dataclass(slots=True, kw_only=True)
class TurnOutput(ModelRunnerOutput):
    step_seconds: float | None  # the device's time for one step of the burst, if any
    worker_seconds: float  # the host's time to launch a turn, averaged
