"""Counts what a real GPU's host pays for: launches, waits and time outside kernels."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_overlay.host.memory import mark_host, on_host, storages_in, tensors_in

aten = torch.ops.aten
ALLOCATORS = frozenset(
    [
        aten.empty,
        aten.empty_like,
        aten.empty_strided,
        aten.new_empty,
        aten.new_empty_strided,
    ]
)


@dataclass
class Meter:
    launches: int = 0  # graphs and kernels, and torch operations while `counting`
    waits: int = 0  # times that the host blocked on the device, while `counting`
    device_seconds: float = 0.0  # CPU time spent emulating the device


class _Thread(threading.local):
    counting = False
    on_device = False


METER = Meter()
_thread = _Thread()


def is_view(op: Any) -> bool:
    return (
        op.is_view
        or torch.Tag.inplace_view in op.tags
        or op is aten._unsafe_view.default
    )


def is_device_work() -> bool:
    return _thread.on_device


def count_launch() -> None:
    METER.launches += not _thread.on_device


def count_wait() -> None:
    METER.waits += _thread.counting and not _thread.on_device


@contextlib.contextmanager
def device_work() -> Iterator[None]:
    if _thread.on_device:
        yield
        return
    _thread.on_device, start = True, time.thread_time()
    try:
        yield
    finally:
        _thread.on_device = False
        METER.device_seconds += time.thread_time() - start


class _CountOperations(TorchDispatchMode):
    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        # `to`, `contiguous` and `reshape` pass for views even when they copy.
        aliases = is_view(op) and {*storages_in(outputs)} <= {*storages_in(inputs)}
        if aliases or op.overloadpacket in ALLOCATORS:
            return result
        may_upload = op.overloadpacket in (aten.to, aten._to_copy)
        if all(map(on_host, inputs or outputs)) and not may_upload:
            for tensor in outputs:
                mark_host(tensor)
        else:
            if torch.Tag.data_dependent_output in op.tags:
                count_wait()
            count_launch()
        return result


@contextlib.contextmanager
def counting() -> Iterator[None]:
    """Also count torch operations and waits. This is slow, so time nothing under it."""
    _thread.counting = True
    try:
        with _CountOperations():
            yield
    finally:
        _thread.counting = False
