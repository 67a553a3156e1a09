"""Chooses the number of steps in a turn."""

import math

from vllm_overlay.settings import MAX_STEPS

# A turn's tokens reach the client together, so this bounds the gap between chunks.
# Where the host's own turn takes longer, that is the gap whatever the device does.
MAX_TURN_SECONDS = 0.025
# The API server must also keep up with the turns, but the engine core cannot see it.
# Its work is per request, like the scheduler's, so it is taken as a multiple of that.
API_SERVER_COST = 3.0
# For the hops between processes, which no clock here covers, and for jitter.
MARGIN = 1.25


def choose_num_steps(
    step_seconds: float, engine_seconds: float, worker_seconds: float
) -> int:
    """The fewest steps that keep the device busy while the host does a turn."""
    if step_seconds <= 0:  # Not measured yet.
        return 1
    host_seconds = engine_seconds + worker_seconds
    to_cover = max(host_seconds * MARGIN, engine_seconds * API_SERVER_COST)
    return _capped(math.ceil(to_cover / step_seconds), step_seconds, host_seconds)


def count_free_steps(step_seconds: float, host_seconds: float) -> int:
    """As many as fit in the host's turn, so a request that gets one is not slowed."""
    if step_seconds <= 0:  # Only a burst is timed.
        return 2
    return _capped(int(host_seconds / step_seconds), step_seconds, host_seconds)


def _capped(num_steps: int, step_seconds: float, host_seconds: float) -> int:
    longest = max(MAX_TURN_SECONDS, host_seconds)
    return max(1, min(num_steps, int(longest / step_seconds), MAX_STEPS))
