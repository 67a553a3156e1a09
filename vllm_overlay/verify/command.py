"""The `vllm-overlay verify` command. Every command imports this, so keep it light."""

import argparse

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.target import why_unpatched


def verify(args: argparse.Namespace) -> int:
    """Check the overlay's output against stock's. Other flags go to vllm serve."""
    from vllm_overlay.verify.run import run_verify

    if why := why_unpatched():
        raise OverlayError(f"Cannot verify the overlay: {why}")
    return 0 if run_verify(args.model, args.serve_flags, args.only_pass) else 1


def add_verify_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL")
    command.add_argument("--only-pass", type=int, choices=(1, 2), help="run just one")
