"""A moving average of durations, in which a stall does not linger."""

_MAX_SECONDS = 0.040  # well past the longest turn


class Average:
    def __init__(self) -> None:
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        seconds = min(seconds, _MAX_SECONDS)
        self.seconds += (seconds - self.seconds) * (0.25 if self.seconds else 1)
