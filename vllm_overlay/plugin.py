"""The `vllm.general_plugins` entry point. It must import on unpatched vLLM too."""

import multiprocessing

from vllm import envs, plugins

from vllm_overlay.log import logger
from vllm_overlay.series.target import why_unpatched
from vllm_overlay.settings import VARIABLES, read_settings


def register() -> None:
    settings = read_settings()
    if hasattr(envs, "register_runtime_variable"):
        for name in VARIABLES:
            envs.register_runtime_variable(name)

    why_off = why_unpatched() if settings.enabled else "VLLM_OVERLAY=0."
    if why_off is None:
        from vllm_overlay.extension import Overlay

        plugins.register_engine_extension(Overlay(settings))
    elif multiprocessing.parent_process() is None:
        logger.warning("vllm-overlay is off: %s", why_off)
