"""Tells "host" tensors from "device" tensors, although all are on the CPU.

Host memory is what NumPy shares, which torch marks by fixing the storage's size. In
arguments, the string "cpu" is the host and a `torch.device` is the device, which is
how vLLM spells them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves


def on_host(tensor: torch.Tensor) -> bool:
    return not tensor.untyped_storage().resizable()


def mark_host(tensor: torch.Tensor) -> torch.Tensor:
    with _disable_current_modes():
        alias = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        torch._C.TensorBase.numpy(alias)
    return tensor


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def storages_in(tree: Any) -> Iterator[torch.UntypedStorage]:
    yield from (tensor.untyped_storage() for tensor in tensors_in(tree))


def spoil(tensor: torch.Tensor) -> torch.Tensor:
    """Stand for memory that nothing has written yet: NaN, or a wrong small integer."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 113)


class MappedBuffer:
    """vLLM's `UvaBuffer`: host memory that kernels read in place, with no copy."""

    def __init__(self, size: int | Sequence[int], dtype: torch.dtype) -> None:
        self._device_view = torch.zeros(size, dtype=dtype)
        self.np = np.from_dlpack(self._device_view)  # Leaves the storage unmarked.
        self.cpu = torch.from_numpy(self.np)

    def uva(self, n: int | None = None) -> torch.Tensor:
        return self._device_view[:n]
