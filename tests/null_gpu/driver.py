"""What driver.cpp counts and records. Import it only on the null GPU."""

import contextlib
import ctypes
import os
import traceback
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

_library = ctypes.CDLL("libcuda.so.1")
_recorded = []


class Counts(NamedTuple):
    launches: int  # by the host: kernels, copies and graphs
    kernels: int  # kernels and copies that the device ran, from graphs too
    waits: int
    graphs: int
    graph_nodes: int
    bytes_used: int


def counts():
    out = (ctypes.c_long * len(Counts._fields))()
    _library.nullCounts(out)
    return Counts(*out)


def occupy(seconds):
    """Keeps the device busy for that long, after all that it has been given."""
    _library.nullOccupy(ctypes.c_long(int(seconds * 1e9)))


@contextlib.contextmanager
def trace(path):
    """Writes each launch and its grid to a file. A graph's are indented under it."""
    _library.nullTrace(os.fsencode(path))
    yield
    _library.nullTrace(None)


def enqueue(work):
    """Runs `work` on the CPU: now, or at each replay of the graph under capture."""
    if torch.cuda.is_current_stream_capturing():
        _recorded.append(work)
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        _library.nullRecord(stream, ctypes.c_long(len(_recorded) - 1))
    else:
        with _disable_current_modes():
            work()


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _replay(index):
    try:
        with _disable_current_modes(), torch.inference_mode():
            _recorded[index]()
    except BaseException:  # as fatal as a fault on a device
        traceback.print_exc()
        os._exit(70)


_library.nullSetCallback(_replay)


def on_cpu(value):
    """A tensor's alias does not keep its memory alive, just as a graph does not."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cuda:
        return value if value.dim() else value.clone()
    storage, cpu = value.untyped_storage(), torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), cpu, storage.nbytes()
    )
    empty = torch.empty(0, dtype=value.dtype, device=cpu)
    return empty.set_(alias, value.storage_offset(), value.shape, value.stride())
