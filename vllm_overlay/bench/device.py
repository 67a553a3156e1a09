"""Names the device, for every figure and verdict."""

import os

from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings


def device_name() -> str:
    if read_settings().on_host:
        return "host"
    import torch

    if not torch.cuda.device_count():
        raise OverlayError(
            "No GPU is visible. Set VLLM_OVERLAY_DEVICE=host to use the host platform."
        )
    from vllm.platforms import current_platform

    name = current_platform.get_device_name()  # Through NVML, so it holds no memory.
    # The tests' stand-in for a GPU gives the name of a real one.
    return f"the null GPU, posing as {name}" if "NULL_GPU" in os.environ else name
