"""The `vllm.general_plugins` entry point. It must work on unpatched vLLM too.

vLLM logs an error in importing this module, and goes on. So whatever could fail is
imported by `register`, where `strict` can stop the server.
"""

import multiprocessing

from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import VARIABLES, Settings, read_settings


def register() -> None:
    from vllm import envs

    from vllm_overlay.log import logger

    settings = read_settings()
    if hasattr(envs, "register_runtime_variable"):
        for name in VARIABLES:
            envs.register_runtime_variable(name)
    try:
        off = (
            _turn_on(settings) if settings.enabled else ("disabled", "VLLM_OVERLAY=0.")
        )
    except ImportError as error:
        off = "import_error", f"it does not import: {error}."
    if off is None:
        return
    reason, why = off
    if settings.strict:
        raise OverlayError(f"vllm-overlay is off, and VLLM_OVERLAY=strict: {why}")
    if multiprocessing.parent_process() is None:
        logger.warning("vllm-overlay is off: %s", why)
    from vllm_overlay.gauge import BurstsGauge

    BurstsGauge("", "").show(reason)


# So that installing the overlay leaves VLLM_USE_RUST_FRONTEND=auto its choice.
register.frontend_neutral = True  # type: ignore[attr-defined]


def _turn_on(settings: Settings) -> tuple[str, str] | None:
    """If it cannot: the reason's label, and what to do about it."""
    from vllm import plugins

    from vllm_overlay.series.target import why_unpatched

    if why := why_unpatched():
        return "unpatched", why
    from vllm_overlay.extension import Overlay

    plugins.register_engine_extension(Overlay(settings))
    return None
