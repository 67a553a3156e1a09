"""Chooses the number of steps in a turn. Nothing here reads a clock."""

import math
from typing import NamedTuple

from vllm_overlay.scheduler.planning import Pace
from vllm_overlay.settings import MAX_STEPS

# A turn's tokens reach the client together, so this bounds the gap between chunks.
# Where the host's own turn takes longer, that is the gap whatever the device does.
MAX_TURN_SECONDS = 0.025
# For the hops between processes, which no clock here covers, and for jitter.
MARGIN = 1.75
# The front end has a queue for its jitter, so more would only delay first tokens.
FRONT_END_MARGIN = 1.1
# Of a turn with a grammar, the share for which the device may wait on the scheduler.
MAX_IDLE_SHARE = 0.1


class HostTimes(NamedTuple):
    """The seconds that each part of the host spends on a turn."""

    engine: float  # settling one turn and planning the next
    worker: float  # launching it, less the device's time for prompts on vLLM's path
    front_end: float = 0  # in the busiest process that takes the engine's outputs
    masks: float = 0  # in each step, or 0 with no grammar
    shares_process: bool = True  # Workers in other processes overlap with the engine.
    turn: float = 0  # from one to the next, while `front_end` was measured


class DeviceTimes(NamedTuple):
    """The seconds that the device is expected to spend on the turn being planned."""

    step: float  # in the last burst, or 0 before the first
    slowest_step: float = 0  # if the batch has grown since, or waits for masks
    prompts: float = 0  # that prompt tokens add to the first step


def choose_pace(host: HostTimes, device: DeviceTimes) -> Pace:
    """Usually, the fewest steps that keep the device busy while the host does a turn.

    A request on vLLM's path gets one step a turn. Beside it run only as many as fit in
    the host's turn, so that it is not slowed.
    """
    if device.step <= 0:
        return Pace(1, 2)  # Only a burst is timed.
    step, round_trip = max(device.step, host.masks), host.engine + host.worker
    own_turn = round_trip if host.shares_process else max(host.engine, host.worker)

    def capped(num_steps: int, host_seconds: float) -> int:
        room = max(MAX_TURN_SECONDS, host_seconds) - device.prompts
        # Two steps make a burst, and so replace a pessimistic bound with a time.
        safe = max(int(room / max(step, device.slowest_step)), 2)
        return max(1, min(num_steps, safe, int(room / step), MAX_STEPS))

    to_cover = max(round_trip * MARGIN, _shortest_turn_for_front_end(host))
    if host.masks:
        # Each step needs the host, so the device has only one to run meanwhile.
        away = round_trip if host.shares_process else host.worker
        to_cover = max(to_cover, (away + host.masks - step) / MAX_IDLE_SHARE)
    return Pace(
        capped(math.ceil(to_cover / step), round_trip),
        capped(int(own_turn / step), own_turn),
    )


def _shortest_turn_for_front_end(host: HostTimes) -> float:
    """Half of its time is taken to be for tokens and requests, not for turns.

    That half grows with the turn. Taking it as fixed would keep a long turn long. The
    half only sets how fast turns change: they settle where the front end just keeps up.
    """
    if not host.front_end:
        return 0
    half = host.front_end * FRONT_END_MARGIN / 2
    return half / (1 - half / max(host.turn, host.front_end))
