"""The `vllm-overlay check` command. Every command imports this, so keep it light."""

import argparse
import dataclasses
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from vllm_overlay.check.verdict import Objection, Verdict
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.target import why_unpatched
from vllm_overlay.settings import read_settings

_PROCESSES = multiprocessing.get_context("spawn")
_DISABLED = Objection("disabled", "VLLM_OVERLAY is 0.", "Unset it.")


def check(args: argparse.Namespace) -> int:
    """Say whether a server would burst, and why not. Other flags go to vllm serve."""
    try:
        verdict = _judge(args.model, args.serve_flags)
    except OverlayError as error:
        if args.json:
            print(json.dumps({"model": args.model, "error": str(error)}, indent=2))
        raise
    if args.json:
        print(json.dumps(verdict.as_json(), indent=2))
    else:
        print(*verdict.lines(), sep="\n")
    return 0 if verdict.bursts else 1


def add_check_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL")
    command.add_argument("--json", action="store_true", help="print JSON")


def _judge(model: str, flags: list[str]) -> Verdict:
    settings = read_settings()
    if why := why_unpatched():
        later = "Anything else shows only once vLLM is patched."
        return Verdict(model, reasons=(Objection("unpatched", f"{why} {later}"),))
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        try:
            verdict = pool.submit(_examine, model, flags).result()
        except BrokenProcessPool as error:
            raise OverlayError("vLLM crashed while it built the model.") from error
    if settings.enabled:
        return verdict
    reasons = _DISABLED, *verdict.reasons
    return dataclasses.replace(
        verdict, bursts=False, prompt_graphs=False, reasons=reasons
    )


def _examine(model: str, flags: list[str]) -> Verdict:
    """In a process of its own, since vLLM and its libraries print where we answer."""
    os.dup2(2, 1)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.update(VLLM_OVERLAY="1", VLLM_NO_USAGE_STATS="1")
    from vllm.platforms import current_platform
    from vllm.usage.usage_lib import UsageContext

    from vllm_overlay.bench.offline import engine_args

    if current_platform.is_unspecified():
        raise OverlayError(
            "vLLM finds no GPU. Run this on the machine that will serve."
        )
    try:
        args = engine_args([f"--model={model}", *flags])
        from vllm_overlay.check.examine import examine

        return examine(args, UsageContext.OPENAI_API_SERVER)
    except SystemExit:  # Its parser has said why.
        raise OverlayError("vllm serve would refuse these flags.") from None
    except Exception as error:  # vLLM may raise anything, and not all of it pickles.
        name = type(error).__name__
        raise OverlayError(f"vLLM cannot set up {model}: {name}: {error}") from None
