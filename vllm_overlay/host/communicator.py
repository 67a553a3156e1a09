"""Collectives over gloo, each one node of a graph."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.device_communicators.base_device_communicator import (
    DeviceCommunicatorBase,
)
from vllm.distributed.device_communicators.xpu_communicator import XpuCommunicator

from vllm_overlay.host.streams import kernel


@kernel
def _all_reduce(tensor: torch.Tensor, group: Any) -> None:
    dist.all_reduce(tensor, group=group)


@kernel
def _all_gather(outputs: list[torch.Tensor], tensor: torch.Tensor, group: Any) -> None:
    dist.all_gather(outputs, tensor, group=group)


class HostCommunicator(XpuCommunicator):
    """vLLM captures graphs only with a CUDA or XPU communicator.

    The XPU one is plain `torch.distributed`, so it serves for the rest.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        DeviceCommunicatorBase.__init__(self, *args, **kwargs)
        self.ca_comm = None

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        output = input_.clone(memory_format=torch.contiguous_format)
        _all_reduce(output, self.device_group)
        return output

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        shards = [input_.new_empty(input_.shape) for _ in range(self.world_size)]
        _all_gather(shards, input_.contiguous(), self.device_group)
        return torch.cat(shards, dim)
