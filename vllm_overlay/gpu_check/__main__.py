"""The command behind scripts/gpu-check.sh. It runs in the repository's root."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu_check.parts import DEFAULT_PARTS, PARTS, TOTAL_MINUTES


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/gpu-check.sh",
        usage="%(prog)s [PART...] [options] | list | report FILE...",
        description="Check a build on a GPU. `list` names the parts, and `report` "
        "sums up the suite.json files of several commands. Results go to $OUT, or "
        "suite-results.",
    )
    parser.add_argument(
        "words", nargs="*", metavar="PART", help=f"default: {' '.join(DEFAULT_PARTS)}"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        default=TOTAL_MINUTES,
        metavar="N",
        help="end the whole command within this time (default: %(default)s)",
    )
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="use tiny models and workloads, and ten times the time limits",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _make_parser()
    args = parser.parse_intermixed_args(argv)
    if args.words == ["list"]:
        print(*PARTS, sep="\n")
        return 0
    out = Path(os.environ.get("OUT") or "suite-results")
    try:
        if args.words[:1] == ["report"]:
            from vllm_overlay.gpu_check.results import report

            return 0 if report(list(map(Path, args.words[1:])), out) else 1
        if unknown := [word for word in args.words if word not in PARTS]:
            parser.error(f"{unknown[0]!r} is not one of the parts: {', '.join(PARTS)}")
        if not args.minutes >= 1:
            parser.error("--minutes must be at least 1")
        from vllm_overlay.gpu_check.run import run_check

        names = list(dict.fromkeys(args.words or DEFAULT_PARTS))
        return 0 if run_check(names, out, args.minutes, args.rehearse) else 1
    except (OverlayError, OSError) as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    # Being ended from outside must still stop the servers, and save their logs.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
