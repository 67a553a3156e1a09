"""The CPU time that a token costs vLLM's Python front end, beside unpatched vLLM.

It needs no model and no GPU. docs/front-end.md has the method.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import rich
from rich.progress import track
from rich.table import Table

from tests.patches.workloads import WORKLOADS
from vllm_overlay.bench.shipped import shipped_vllm

ROOT = Path(__file__).parents[2]
ENV = dict(
    PYTHONPATH=str(ROOT),
    OMP_NUM_THREADS="1",
    VLLM_LOGGING_LEVEL="ERROR",
    VLLM_LOGGING_STREAM="ext://sys.stderr",
    VLLM_NO_USAGE_STATS="1",
    VLLM_OVERLAY="0",
    VLLM_OVERLAY_DEVICE="host",
)


@contextlib.contextmanager
def meter(folder):
    """Yields a function that runs a workload on the vLLM that `folder` imports."""
    with subprocess.Popen(
        [sys.executable, "-m", "tests.patches.metered"],
        cwd=folder,
        env=os.environ | ENV,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:

        def measure(name, burst):
            print(name, burst, file=server.stdin, flush=True)
            if not (line := server.stdout.readline()):
                sys.exit(f"The server failed on {name}.")
            return float(line)

        yield measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads", nargs="+", choices=WORKLOADS, default=[*WORKLOADS]
    )
    parser.add_argument("--burst", type=int, default=6, help="tokens in an output")
    parser.add_argument("--runs", type=int, default=2, help="the cheapest counts")
    args = parser.parse_args()

    columns = "stock", "patched", "in bursts", "to stock", "to patched"
    table = Table("workload", *columns, title="CPU microseconds a token")
    with meter(shipped_vllm()) as stock, meter(ROOT) as patched:
        for name in track(args.workloads, "Measuring", transient=True):
            runs = [  # They take turns, so that other load disturbs each alike.
                (stock(name, 1), patched(name, 1), patched(name, args.burst))
                for _ in range(args.runs)
            ]
            costs = [min(column) for column in zip(*runs)]
            ratios = [f"{costs[-1] / cost:.2f}x" for cost in costs[:-1]]
            table.add_row(name, *(f"{cost:.1f}" for cost in costs), *ratios)
    rich.print(table)


if __name__ == "__main__":
    main()
