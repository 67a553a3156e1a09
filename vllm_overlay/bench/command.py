"""The `vllm-overlay bench` command. Every command imports this, so keep it light."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.target import why_unpatched


def bench(args: argparse.Namespace) -> int:
    """Compare stock, tuned stock and the overlay. Other flags go to vllm serve."""
    from vllm_overlay.bench.run import run_benchmark
    from vllm_overlay.bench.suite import run_suite

    if why := why_unpatched():
        raise OverlayError(f"Cannot measure the overlay: {why}")
    if args.suite:
        if args.workloads or args.json or args.schemas:
            raise OverlayError("--suite has its own workloads, and its own JSON file.")
        run_suite(args.suite.resolve(), args.only, args.serve_flags, args.repeats)
        return 0
    if args.only:
        raise OverlayError("--only needs --suite.")
    run_benchmark(
        args.model,
        args.serve_flags,
        args.workloads,
        args.repeats,
        args.json,
        args.schemas,
    )
    return 0


def add_bench_options(command: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    is_suite = any(word.split("=")[0] == "--suite" for word in argv)
    if not is_suite:  # An optional one would take the value of a flag for vLLM.
        command.add_argument("model", metavar="MODEL", help="left out with --suite")
    command.add_argument(
        "--suite",
        nargs="?",
        type=Path,
        const=Path("suite-results"),
        metavar="DIR",
        help="run the standard suite, and save it in DIR (default: %(const)s)",
    )
    command.add_argument("--only", metavar="PART,...", help="run part of the suite")
    command.add_argument(
        "--workloads",
        metavar="NAME:N[/INTERFACE][@RATE],...",
        help="such as greedy:64, json:8/chat or chat:32@70%%; N are in flight",
    )
    command.add_argument("--repeats", type=int, metavar="N", help="timed runs of each")
    command.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    command.add_argument(
        "--schemas",
        type=Path,
        metavar="FILE",
        help="JSON schemas, one a line, for the json requests to take in turn",
    )
