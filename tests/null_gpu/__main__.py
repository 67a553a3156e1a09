"""Runs a command on the null GPU, such as `vllm serve MODEL`."""

import argparse
import os

from tests.null_gpu.build import CARDS, environment, why_unavailable

parser = argparse.ArgumentParser("python -m tests.null_gpu", description=__doc__)
parser.add_argument("--card", choices=CARDS, default=CARDS[0])
parser.add_argument(
    "--no-values",
    action="store_true",
    help="compute nothing, and make the tokens up: for models of real sizes",
)
parser.add_argument("command")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
args = parser.parse_args()
if why := why_unavailable():
    parser.error(why)
env = os.environ | environment(args.card, not args.no_values)
os.execvpe(args.command, [args.command, *args.arguments], env)
