"""Measures, from the engine, the CPU time of the processes that take its outputs.

The kernel's clocks need no help from the front end, so they serve the Rust one too.
"""

import contextlib
import ctypes
import multiprocessing
import time

import psutil

_LIBC = ctypes.CDLL(None)


class FrontEnds:
    """The API servers on this machine, or the program that calls `LLM.generate`."""

    def __init__(self) -> None:
        self._client_indices: set[int] = set()
        self._readings: dict[int, float] = {}  # by clock

    def meet(self, client_index: int) -> None:
        """A front end starts after the engine, and is surely up once it has sent."""
        if client_index not in self._client_indices:
            self._client_indices.add(client_index)
            self._readings = dict.fromkeys(filter(None, map(_clock_of, _find())), 0.0)
            self.take_seconds()

    def take_seconds(self) -> float:
        """The busiest one's CPU time since the last call."""
        most = 0.0
        for clock, before in self._readings.items():
            with contextlib.suppress(OSError):  # It has ended.
                self._readings[clock] = now = time.clock_gettime(clock)
                most = max(most, now - before)
        return most


def _find() -> list[int]:
    """The engine's parent, and any API servers that it started beside the engine."""
    parent = multiprocessing.parent_process()
    name = multiprocessing.current_process().name
    if parent is None or parent.pid is None or not name.startswith("EngineCore"):
        # The engine is a Ray actor, or runs in its caller's thread. There the caller's
        # work falls between settling and planning, and counts as the engine's.
        return []
    pids = [parent.pid]
    with contextlib.suppress(psutil.Error):
        pids += [p.pid for p in psutil.Process(parent.pid).children() if _serves(p)]
    return pids


def _serves(process: psutil.Process) -> bool:
    try:
        command = process.cmdline()
    except psutil.Error:
        return False
    # vLLM retitles a Python API server, and runs the Rust one as `vllm-rs frontend`.
    return "::APIServer" in "".join(command[:1]) or command[1:2] == ["frontend"]


def _clock_of(pid: int) -> int | None:
    """It counts nanoseconds. psutil's figures count ticks, which outlast a turn."""
    clock = ctypes.c_int()
    return None if _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock)) else clock.value
