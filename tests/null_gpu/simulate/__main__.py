"""Drives real servers on the null GPU, whose steps take what they took on an H100.

The host's work is real and the device is a clock, so no figure here is a GPU's.
"""

import argparse
import itertools
import os
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from tests.null_gpu.build import environment, why_unavailable
from tests.null_gpu.simulate.fit import MEASURED
from tests.null_gpu.simulate.measure import (
    FRONT_ENDS,
    SERVERS,
    Row,
    setup_of,
    write_deployment,
)
from vllm_overlay.bench.client import Client
from vllm_overlay.bench.logs import blaming
from vllm_overlay.bench.server import Launcher, wait_until_ready
from vllm_overlay.bench.waiting import Deadline, progress
from vllm_overlay.bench.workloads import parse_workloads
from vllm_overlay.errors import OverlayError

_BEYOND_THE_SUITE = {"qwen3-0.6b": ["greedy:256/chat"]}
# Each heading, and how a cell shows one server's figures.
_SATURATED = {
    "tokens/s": "{0.tokens_per_s:,.0f}",
    "busy": "{0.busy:.2f}",
    "busy, first step to last": "{0.busy_between_steps:.2f}",
    "front end µs": "{0.front_end_us:.0f}",
    "p99 gap ms": "{0.gap_p99_ms:.0f}",
    "step ms": "{0.step_ms:.1f}",
    "steps a turn": "{0.steps_per_turn:.1f}",
    "graphed": "{0.graphed:.0%}",
}
_AT_RATE = {
    "at the rate: p99 gap ms": "{0.gap_p99_ms:.0f}",
    "first token ms": "{0.first_token_ms:.1f}",
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        "python -m tests.null_gpu.simulate",
        description=__doc__,
        epilog="Any other flag goes to `vllm serve`.",
        allow_abbrev=False,
    )
    for name, choices in [
        ("--deployments", [*MEASURED]),
        ("--front-ends", [*FRONT_ENDS]),
        ("--servers", [*SERVERS]),
    ]:
        parser.add_argument(name, nargs="+", choices=choices, default=choices)
    parser.add_argument(
        "--workloads", type=_workloads, help="as in the benchmark; default: the suite's"
    )
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=1)
    parser.add_argument(
        "--load",
        type=int,
        choices=range(101),
        default=70,
        metavar="PERCENT",
        help="the fixed rate, as a share of what stock serves; 0 leaves that run out",
    )
    parser.add_argument("--logs", type=Path, help="where to keep the servers' logs")
    args, args.flags = parser.parse_known_args()
    if why := why_unavailable():
        parser.error(why)
    if "stock" not in args.servers:  # It sets the rate.
        args.load = 0
    return args


def _workloads(names):
    try:
        workloads = parse_workloads(names)
    except OverlayError as error:
        raise argparse.ArgumentTypeError(error) from error
    if any(workload.rate or workload.is_offline for workload in workloads):
        raise argparse.ArgumentTypeError("leave out @RATE and /generate")
    return workloads


def simulate(args, deployment, client):
    """Yields the table's rows. The servers start side by side, and then take turns."""
    model, flags = write_deployment(deployment)
    names = [*MEASURED[deployment], *_BEYOND_THE_SUITE.get(deployment, ())]
    keys = list(itertools.product(args.front_ends, args.servers))
    setups = [setup_of(deployment, *key, flags + args.flags) for key in keys]
    with Launcher(model, args.logs, Deadline()).launch(*setups) as started:
        wait_until_ready(*started)
        by_key = dict(zip(keys, started))
        for front_end in args.front_ends:
            servers = {name: by_key[front_end, name] for name in args.servers}
            for workload in args.workloads or parse_workloads(",".join(names)):
                cells = compare(args, client, servers, deployment, workload)
                row = deployment, str(workload), front_end, *cells
                progress(" | ".join(row))
                yield row


def compare(args, client, servers, deployment, workload):
    rows, saturated, at_rate = {}, {}, {}
    for name, server in servers.items():
        with blaming(server.log):
            rows[name] = Row(client, server, deployment, workload)
            saturated[name] = rows[name].saturated(args.repeats)
    if not args.load:
        return _cells(_SATURATED, saturated)
    rate = saturated["stock"].requests_per_s * args.load / 100
    for name, server in servers.items():
        with blaming(server.log):
            at_rate[name] = rows[name].at_rate(rate)
    return [*_cells(_SATURATED, saturated), f"{rate:.1f}", *_cells(_AT_RATE, at_rate)]


def _cells(columns, figures):
    return [" / ".join(map(cell.format, figures.values())) for cell in columns.values()]


def main():
    args = parse_arguments()
    args.logs = args.logs or Path(tempfile.mkdtemp(prefix="vllm-simulate-"))
    args.logs.mkdir(parents=True, exist_ok=True)
    os.environ.update(environment(values=False))
    headings = [*_SATURATED, *["requests/s", *_AT_RATE] * bool(args.load)]
    table = Table("deployment", "workload", "front end", *headings, box=box.MARKDOWN)
    try:
        with Client() as client:
            for deployment in args.deployments:
                for row in simulate(args, deployment, client):
                    table.add_row(*row)
    except OverlayError as error:
        raise SystemExit(error) from error
    finally:  # A failure loses none of the rows before it.
        print(f"Simulated on the null GPU. Each cell has: {' / '.join(args.servers)}.")
        Console(width=1000, emoji=False).print(table)


if __name__ == "__main__":
    main()
