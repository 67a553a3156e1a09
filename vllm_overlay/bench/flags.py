"""Checks and rewrites the flags that a user passes on to `vllm serve`."""

import json
import re
from collections.abc import Sequence

from vllm_overlay.errors import OverlayError

# By default a server takes all of the GPU's memory, and wants to find it free.
SHARED_GPU = ["--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=1G"]
# A worker learns of `--load-format peaked` from the probe.
PROBE = "--worker-extension-cls=vllm_overlay.bench.gpu_probe.GpuProbe"
_OWN_FLAGS = ("--host", "--port", "--uds", "--api-key")


def check_flags(flags: Sequence[str], *also_own: str) -> None:
    for flag in flags:
        if (name := _flag_name(flag)) in _OWN_FLAGS + also_own:
            raise OverlayError(
                f"This command runs private servers, so leave out {name}."
            )


def without_secrets(flags: Sequence[str]) -> list[str]:
    names = list(map(_flag_name, flags))
    return [
        flag
        for flag, name, previous in zip(flags, names, ["", *flags])
        if name != "--hf-token" and previous.replace("_", "-") != "--hf-token"
    ]


def _flag_name(flag: str) -> str:
    return flag.partition("=")[0].replace("_", "-")


def with_dotted_compilation_config(flags: Sequence[str]) -> list[str]:
    """vLLM merges a user's settings with ours only if both are spelled this way."""
    prefix, remaining, result = "--compilation-config", iter(flags), []
    for flag in remaining:
        flag = re.sub(r"^(-cc|--compilation_config)\b", prefix, flag)
        name, _, value = flag.partition("=")
        if name != prefix:
            result.append(flag)
            continue
        try:
            settings = json.loads(value or next(remaining, "")).items()
        except (AttributeError, ValueError) as error:
            raise OverlayError(f"{prefix} needs a JSON object: {error}") from error
        result += [f"{prefix}.{key}={json.dumps(item)}" for key, item in settings]
    return result
