"""Points the CUDA parts of torch at the emulator."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import psutil
import torch

from vllm_overlay.host import graphs, interpreter, meter, streams
from vllm_overlay.host.memory import mark_host, on_host, spoil
from vllm_overlay.host.recorder import Node


@functools.cache
def install() -> None:
    _install_device()
    _install_transfers()
    _install_collectives()
    interpreter.install()


def nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _memory_info(device: Any = None) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


def replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _install_device() -> None:
    for module in torch, torch.cuda:
        replace(module, Stream=streams.Stream, Event=streams.Event)
    for module in torch.cuda, torch.accelerator:
        replace(
            module,
            current_stream=streams.current_stream,
            set_stream=streams.set_stream,
            synchronize=streams.synchronize,
            empty_cache=nothing,
            reset_peak_memory_stats=nothing,
            memory_stats=lambda device=None: {},
        )
    replace(torch.accelerator, get_memory_info=_memory_info, set_device_index=nothing)
    replace(
        torch.cuda,
        CUDAGraph=graphs.CUDAGraph,
        graph=graphs.graph,
        graph_pool_handle=graphs.graph_pool_handle,
        is_current_stream_capturing=streams.is_capturing,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_blas_handle=nothing,
    )


def _install_transfers() -> None:
    """On a CPU tensor these are no-ops, or never reach the dispatcher."""
    base = torch._C.TensorBase

    def tolist(self: torch.Tensor) -> Any:
        if not on_host(self):
            streams.block("Tensor.tolist reads device data")
        return base.tolist(self)

    def numpy(self: torch.Tensor, **options: Any) -> Any:
        # CUDA refuses this for device data, so outside a capture it is host data.
        if streams.is_capturing() and not on_host(self):
            streams.block("Tensor.numpy reads device data")
        return base.numpy(self, **options)

    def to(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        target = kwargs.get("device", args[0] if args else None)
        downloads = isinstance(target, str) and target == "cpu" and not on_host(self)
        uploads = isinstance(target, torch.device) and on_host(self)
        if not (downloads or uploads) or meter.is_device_work():
            return base.to(self, *args, **kwargs)
        blocking = not kwargs.get("non_blocking")
        if blocking:
            streams.block("a blocking copy between host and device")
        options: Any = kwargs | {"copy": True, "non_blocking": True}
        copy = base.to(self, *args, **options)
        # Only an explicit copy is surely a download: vLLM also moves host tensors "to"
        # the host, and reads them at once.
        if (
            downloads
            and kwargs.get("copy")
            and not (blocking or streams.is_deferring())
        ):
            return _deliver_later(copy)
        if blocking:
            streams.current_stream().run_pending()
        return mark_host(copy) if downloads else copy

    replace(
        torch.Tensor,
        tolist=tolist,
        numpy=numpy,
        to=to,
        cpu=lambda self: self.to("cpu"),
        pin_memory=lambda self: mark_host(self.clone()),
        record_stream=nothing,
    )


def _install_collectives() -> None:
    """Pipeline stages call these directly. A peer waits, so none is held back."""

    def at_once(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        streams.current_stream().run_pending()
        with streams.running_on_device():
            return collective(*args, **kwargs)

    for name in "broadcast", "all_gather_object":
        collective = getattr(torch.distributed, name)
        setattr(torch.distributed, name, functools.partial(at_once, collective))


def _deliver_later(snapshot: torch.Tensor) -> torch.Tensor:
    with meter.device_work():
        arriving = mark_host(spoil(torch.empty_like(snapshot)))
        streams.DEFAULT.add(Node(torch.Tensor.copy_, (arriving, snapshot), {}, []))
    return arriving
