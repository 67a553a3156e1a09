"""Chooses the number of steps in a turn. Nothing here reads a clock."""

import math
from typing import NamedTuple

from vllm_overlay.scheduler.planning import Pace
from vllm_overlay.settings import MAX_STEPS

# A turn's tokens reach the client together, so this bounds the gap between chunks.
# Where the host's own turn takes longer, that is the gap whatever the device does.
MAX_TURN_SECONDS = 0.025
# For the hops between processes, which no clock here covers, and for jitter.
MARGIN = 1.25


class HostTimes(NamedTuple):
    """The seconds that each part of the host spends on a turn."""

    engine: float  # settling one turn and planning the next
    worker: float  # launching it, less the device's time for prompts on vLLM's path
    front_end: float = 0  # in the busiest process that takes the engine's outputs
    shares_process: bool = True  # Workers in other processes overlap with the engine.


class DeviceTimes(NamedTuple):
    """The seconds that the device is expected to spend on the turn being planned."""

    step: float  # in the last burst, or 0 before the first
    growth: float = 1  # at most, because the batch has grown since
    prompts: float = 0  # that prompt tokens add to the first step


def choose_pace(host: HostTimes, device: DeviceTimes) -> Pace:
    """Usually, the fewest steps that keep the device busy while the host does a turn.

    A request on vLLM's path gets one step a turn. Beside it run only as many as fit in
    the host's turn, so that it is not slowed.
    """
    if device.step <= 0:
        return Pace(1, 2)  # Only a burst is timed.
    round_trip = host.engine + host.worker
    own_turn = round_trip if host.shares_process else max(host.engine, host.worker)

    def capped(num_steps: int, host_seconds: float) -> int:
        room = max(MAX_TURN_SECONDS, host_seconds) - device.prompts
        most = int(room / (device.step * device.growth))
        return max(1, min(num_steps, most, MAX_STEPS))

    to_cover = MARGIN * max(round_trip, host.front_end)
    return Pace(
        capped(math.ceil(to_cover / device.step), round_trip),
        capped(int(own_turn / device.step), own_turn),
    )
