"""The `vllm-overlay bench` command. Every command imports this, so keep it light."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.bench.logs import log_folder
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.target import why_unpatched


def bench(args: argparse.Namespace) -> int:
    """Compare stock, tuned stock and the overlay. Other flags go to vllm serve."""
    from vllm_overlay.bench.run import run_benchmark
    from vllm_overlay.bench.server import Launcher
    from vllm_overlay.bench.suite import run_suite

    if why := why_unpatched():
        raise OverlayError(f"Cannot measure the overlay: {why}")
    flags, deadline = args.serve_flags, Deadline(args.timeout, args.timeout)
    if args.suite:
        if args.workloads or args.json or args.schemas:
            raise OverlayError("--suite has its own workloads, and its own JSON file.")
        folder = args.suite.resolve()
        logs = args.logs or folder / "logs"
        run_suite(folder, args.only, flags, args.repeats, logs, deadline)
        return 0
    if args.only:
        raise OverlayError("--only needs --suite.")
    with log_folder(args.logs) as logs:
        launcher = Launcher(args.model, logs, deadline)
        run_benchmark(
            launcher, flags, args.workloads, args.repeats, args.json, args.schemas
        )
    return 0


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number over 0")
    return float(text)


def add_server_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--logs", type=Path, metavar="DIR", help="where to keep the servers' logs"
    )
    command.add_argument(
        "--timeout",
        type=positive_number,
        default=Deadline().start_seconds,
        metavar="SECONDS",
        help="the longest wait for a server to start or answer (default: %(default)s)",
    )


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
    add_server_options(command)
