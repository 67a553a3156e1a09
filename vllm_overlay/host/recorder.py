"""Turns torch operations into nodes that run later, on the memory they were given."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from vllm_overlay.host.memory import mark_host, on_host, spoil, tensors_in
from vllm_overlay.host.meter import ALLOCATORS, aten, is_view

_FACTORIES = (
    torch.arange,
    torch.empty,
    torch.full,
    torch.ones,
    torch.tensor,
    torch.zeros,
)
_output_shapes: dict[tuple[Any, str], Any] = {}


class Node(NamedTuple):
    """Device work. Its addresses and Python values are frozen when it is made."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: list[torch.Tensor]

    @classmethod
    def freeze(
        cls, function: Callable[..., Any], args: Any, kwargs: Any, outputs: Any = ()
    ) -> "Node":
        # Fresh aliases, so that reshaping or repointing an original changes nothing.
        with _disable_current_modes():
            parts = (tuple(args), kwargs, list(outputs))
            return cls(function, *tree_map_only(torch.Tensor, torch.detach, parts))

    def run(self) -> None:
        result = self.function(*self.args, **self.kwargs)
        if self.outputs:
            values = (
                [result] if isinstance(result, torch.Tensor) else tensors_in(result)
            )
            for output, value in zip(self.outputs, values):
                output.copy_(value)


class Sink(Protocol):
    """Where nodes go: a graph under capture, or a side stream."""

    def add(self, node: Node) -> None: ...

    def allocated(self, tensor: torch.Tensor) -> None: ...

    def block(self, what: str) -> None:
        """The host needs all earlier work done. A stream does it; a capture refuses."""


class Recorder(TorchDispatchMode):
    def __init__(self, get_sink: Callable[[], Sink]) -> None:
        super().__init__()
        self._get_sink = get_sink

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Composite and custom operators are host code: record what they launch.
        if op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd):
            with self:
                return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if op.namespace != "aten":
            with self:
                return op.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if is_view(op) or op is aten.lift_fresh.default:
            return op(*args, **kwargs)

        sink = self._get_sink()
        if op.overloadpacket in ALLOCATORS:
            result = spoil(op(*args, **kwargs))
            sink.allocated(result)
            return result
        inputs = tensors_in((args, kwargs))
        if (
            inputs
            and all(map(on_host, inputs))
            and not _is_non_blocking(op, args, kwargs)
        ):
            return tree_map_only(torch.Tensor, mark_host, op(*args, **kwargs))
        if what := _why_blocking(op, args, kwargs):
            sink.block(what)
            return op(*args, **kwargs)
        return _defer(sink, op, args, kwargs)


class HostFactories(TorchFunctionMode):
    """Sends each new tensor to the side that its `device` argument names."""

    def __init__(self, get_sink: Callable[[], Sink]) -> None:
        super().__init__()
        self._get_sink = get_sink

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and "out" not in kwargs:
            if not isinstance(kwargs.get("device"), torch.device):
                with _disable_current_modes():
                    return mark_host(func(*args, **kwargs))
            if func is torch.tensor:
                self._get_sink().block("torch.tensor(device=...) copies from the host")
        return func(*args, **kwargs)


def _is_non_blocking(op: Any, args: Any, kwargs: Any) -> bool:
    if op is aten.copy_.default and len(args) > 2:
        return args[2]
    return kwargs.get("non_blocking", False)


def _why_blocking(op: Any, args: Any, kwargs: Any) -> str | None:
    if torch.Tag.data_dependent_output in op.tags:
        return f"{op} reads device data"
    if op.overloadpacket in (aten.index, aten.index_put_, aten.index_put):
        # CUDA counts a mask on the host, unless it only fills with a scalar.
        fills = op.overloadpacket is not aten.index and args[2].dim() == 0
        if not fills and any(
            index.dtype == torch.bool for index in tensors_in(args[1])
        ):
            return f"{op} with a mask has a shape that depends on device data"
    elif torch.Tag.dynamic_output_shape in op.tags and not kwargs.get("output_size"):
        return f"{op} has a shape that depends on device data"
    crosses = op is aten.copy_.default and on_host(args[0]) != on_host(args[1])
    if crosses and not _is_non_blocking(op, args, kwargs):
        return "a blocking copy between host and device"
    return None


def _defer(sink: Sink, op: Any, args: Any, kwargs: Any) -> Any:
    """Work out only the shapes now, and hand back outputs that hold garbage."""
    if op is not aten.copy_.default:  # CUDA passes a host scalar by value.
        args = tree_map_only(
            torch.Tensor, lambda t: t.clone() if on_host(t) and not t.dim() else t, args
        )
    if not op._schema.is_mutable:
        result = _empty_outputs(op, args, kwargs)
        outputs = tensors_in(result)
        for output in outputs:
            sink.allocated(output)
        sink.add(Node.freeze(op, args, kwargs, outputs))
        return result

    shapes, originals = _run_on_meta(op, args, kwargs)
    result = tree_map_only(
        torch.Tensor, lambda t: originals[id(t)].resize_(t.shape), shapes
    )
    sink.add(Node.freeze(op, args, kwargs))
    return result


def _empty_outputs(op: Any, args: Any, kwargs: Any) -> Any:
    """Shapes are remembered, since meta kernels are mostly slow Python."""
    signature = tree_map_only(
        torch.Tensor, lambda t: (t.shape, t.stride(), t.dtype), (args, kwargs)
    )
    if (key := (op, repr(signature))) not in _output_shapes:
        _output_shapes[key] = _run_on_meta(op, args, kwargs)[0]
    return tree_map_only(
        torch.Tensor, lambda t: spoil(_empty_like(t, "cpu")), _output_shapes[key]
    )


def _run_on_meta(
    op: Any, args: Any, kwargs: Any
) -> tuple[Any, dict[int, torch.Tensor]]:
    """The result, and the real tensor behind each meta input, by its id."""
    originals = {}

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        shadow = _empty_like(tensor, "meta")
        originals[id(shadow)] = tensor
        return shadow

    meta_args, meta_kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    if any(argument.name == "device" for argument in op._schema.arguments):
        meta_kwargs["device"] = torch.device("meta")
    return op(*meta_args, **meta_kwargs), originals


def _empty_like(tensor: torch.Tensor, device: str) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
        )
