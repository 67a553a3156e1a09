"""Lets vLLM's offloading connector copy KV blocks, on the emulator's side streams."""

import ctypes
from typing import Any

import torch
from vllm.v1.kv_offload.cpu.engines.torch import TorchCopyEngine, TorchEngineConfig
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities

from vllm_overlay.host.streams import kernel


class HostRuntime(DeviceRuntime):
    """A copy runs as late as it may, so it sees any write that did not wait for it."""

    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: Any) -> TorchCopyEngine:
        config = TorchEngineConfig(torch.cuda, _copy, enable_timing=False)
        return TorchCopyEngine(config, device_to_cpu=device_to_cpu)


@kernel
def _copy(
    sources: torch.Tensor, targets: torch.Tensor, sizes: torch.Tensor, **_: Any
) -> None:
    for arguments in zip(targets.tolist(), sources.tolist(), sizes.tolist()):
        ctypes.memmove(*arguments)
