"""The host platform: vLLM's GPU runner on the CPU, with streams and graphs emulated.

This is the only part of the package that monkeypatches.
"""

import os

from vllm_overlay.settings import read_settings


def select_platform() -> str | None:
    """The `vllm.platform_plugins` entry point."""
    if not read_settings().on_host:
        return None
    # vLLM accepts Triton without a driver only if the device list is set and empty.
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    return "vllm_overlay.host.platform.HostPlatform"
