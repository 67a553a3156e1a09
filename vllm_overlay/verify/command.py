"""The `vllm-overlay verify` command. Every command imports this, so keep it light."""

import argparse

from vllm_overlay.bench.command import add_server_options
from vllm_overlay.bench.logs import log_folder
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.target import why_unpatched


def verify(args: argparse.Namespace) -> int:
    """Check the overlay's output against stock's. Other flags go to vllm serve."""
    from vllm_overlay.bench.server import Launcher
    from vllm_overlay.verify.run import run_verify

    if why := why_unpatched():
        raise OverlayError(f"Cannot verify the overlay: {why}")
    with log_folder(args.logs) as logs:
        launcher = Launcher(args.model, logs, Deadline(args.timeout, args.timeout))
        passed = run_verify(
            launcher, args.serve_flags, args.only_pass, args.side_by_side
        )
    return 0 if passed else 1


def add_verify_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("model", metavar="MODEL")
    command.add_argument("--only-pass", type=int, choices=(1, 2), help="run just one")
    command.add_argument(
        "--side-by-side",
        action="store_true",
        help="start stock and the overlay at once, on a GPU with room for both",
    )
    add_server_options(command)
