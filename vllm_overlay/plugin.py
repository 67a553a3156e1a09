"""The `vllm.general_plugins` entry point. It must import on unpatched vLLM too."""

import multiprocessing

from vllm import envs, plugins

from vllm_overlay.errors import OverlayError
from vllm_overlay.log import logger
from vllm_overlay.series.patches import bundled_directory, read_series
from vllm_overlay.series.target import (
    State,
    find_target,
    read_status,
    require_pinned_version,
)
from vllm_overlay.settings import VARIABLES, read_settings


def register() -> None:
    settings = read_settings()
    if hasattr(envs, "register_runtime_variable"):
        for name in VARIABLES:
            envs.register_runtime_variable(name)

    why_off = _why_unpatched() if settings.enabled else "VLLM_OVERLAY=0."
    if why_off is None:
        from vllm_overlay.extension import Overlay

        plugins.register_engine_extension(Overlay(settings))
    elif multiprocessing.parent_process() is None:
        logger.warning("vllm-overlay is off: %s", why_off)


def _why_unpatched() -> str | None:
    try:
        series = read_series(bundled_directory())
        target = find_target(None, series.pin.version)
        require_pinned_version(target, series)
        status = read_status(target, series)
    except OverlayError as error:
        return f"{error} Then run `vllm-overlay apply`."
    # Edits on top of the patches are allowed: that is how new patches are written.
    lacks_patches = status.names(State.CLEAN, State.OUTDATED)
    if lacks_patches or not hasattr(plugins, "register_engine_extension"):
        return "this vLLM lacks its patches. Run `vllm-overlay apply`."
    return None
