"""Measures, from the engine, how busy the processes are that take its outputs.

The kernel's counters need no help from a front end, so they serve the Rust one too.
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
        self._clocks: list[_Clock] = []

    def meet(self, client_index: int) -> None:
        """A front end starts after the engine, and is surely up once it has sent."""
        if client_index not in self._client_indices:
            self._client_indices.add(client_index)
            self._clocks = list(map(_Clock, find_front_ends()))

    def take_seconds(self) -> float:
        """The busiest one's time since the last call."""
        return max((clock.take_seconds() for clock in self._clocks), default=0)


class _Clock:
    """A process's CPU time, and the time that its main thread has waited for a core.

    Without the second, a front end that is starved and far behind would look idle.
    """

    def __init__(self, pid: int) -> None:
        self.pid, self._reading = pid, 0.0
        # psutil's figures count ticks, which outlast a turn.
        clock = ctypes.c_int()
        has_failed = _LIBC.clock_getcpuclockid(pid, ctypes.byref(clock))
        self._cpu_clock = None if has_failed else clock.value
        self.take_seconds()

    def take_seconds(self) -> float:
        before = self._reading
        with contextlib.suppress(OSError):  # It has ended.
            if self._cpu_clock is not None:
                self._reading = time.clock_gettime(self._cpu_clock) + self._waited()
        return max(self._reading - before, 0)

    def _waited(self) -> float:
        try:
            with open(f"/proc/{self.pid}/schedstat", "rb", buffering=0) as file:
                return int(file.read().split()[1]) / 1e9
        except FileNotFoundError:  # Not every kernel keeps it.
            return 0


def find_front_ends() -> list[int]:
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
