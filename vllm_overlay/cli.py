"""The `vllm-overlay` command."""

import argparse
import importlib.metadata
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_overlay.bench.command import add_bench_options, bench
from vllm_overlay.check.command import add_check_options, check
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.checkout import borrow_wheel_files, build_checkout
from vllm_overlay.series.export import export_series
from vllm_overlay.series.install import apply_series, revert_series
from vllm_overlay.series.patches import (
    Pin,
    Series,
    bundled_directory,
    read_pin,
    read_series,
    require_editable,
)
from vllm_overlay.series.target import (
    State,
    Target,
    files_lacking_patches,
    find_target,
    read_status,
    require_pinned_version,
)
from vllm_overlay.verify.command import add_verify_options, verify

_NEXT_STEP = {
    State.CLEAN: "Run `vllm-overlay apply`.",
    State.OUTDATED: "Run `vllm-overlay apply` to update these files:",
    State.MODIFIED: "These files match neither vLLM nor the patches:",
}


def _open(args: argparse.Namespace) -> tuple[Target, Series]:
    series = read_series(args.patches)
    return find_target(args.target, series.pin.version), series


def apply(args: argparse.Namespace) -> int:
    """Patch vLLM."""
    target, series = _open(args)
    verb = "Applied" if apply_series(target, series) else "Already applied:"
    print(
        f"{verb} {len(series.texts)} patches to vLLM {target.version} in {target.root}"
    )
    return 0


def revert(args: argparse.Namespace) -> int:
    """Restore vLLM's own files."""
    target, series = _open(args)
    count = revert_series(target, series)
    print(f"Restored {count} files of vLLM {target.version} in {target.root}")
    return 0


def status(args: argparse.Namespace) -> int:
    """Say whether vLLM is clean, applied, outdated or modified."""
    report: dict[str, object] = {"state": "error"}
    try:
        target, series = _open(args)
        report.update(
            target=str(target.root), vllm=target.version, patches=list(series.texts)
        )
        require_pinned_version(target, series)
        found = read_status(target, series)
        lacking = files_lacking_patches(target, series, found)
        report.update(state=found.state, files=found.files, lacking_patches=lacking)
    except (OverlayError, OSError) as error:
        report.update(error=str(error))
        raise
    finally:
        if args.json:
            print(json.dumps(report, indent=2))
    if not args.json:
        line = f"{found.state}: vLLM {target.version} in {target.root}."
        print(f"{line} {_NEXT_STEP.get(found.state, '')}".rstrip())
        behind = [State.CLEAN, State.OUTDATED] if found.state == State.OUTDATED else []
        for name in found.names(State.MODIFIED, *behind):
            print(f"  {name}")
        if found.state == State.MODIFIED and lacking:
            print("The overlay is off, as these lack patches:", *lacking, sep="\n  ")
    return 0 if found.state == State.APPLIED else 1


def checkout(args: argparse.Namespace) -> int:
    """Build a git repository with the pinned vLLM and one commit per patch."""
    series = read_series(args.patches)
    only = series.names_in(args.groups) if args.groups else None
    tree = build_checkout(args.dest, series, args.source, only)
    count = len(only or series.texts)
    print(f"{args.dest}: vLLM {series.pin.tag} + {count} patches, tree {tree}")
    if not borrow_wheel_files(args.dest, series.pin.version):
        print(
            f"To import it, `pip install vllm=={series.pin.version}` and run this "
            "again: it borrows the wheel's compiled extensions."
        )
    return 0


def export(args: argparse.Namespace) -> int:
    """Write a checkout's commits back to patches/."""
    names = export_series(args.dest, args.patches, args.force)
    print(f"Wrote {len(names)} patches to {args.patches}")
    return 0


def rebase(args: argparse.Namespace) -> int:
    """Move the series onto another vLLM, and show what changed beneath it."""
    from vllm_overlay.series import moving
    from vllm_overlay.series.rebase import Rebase

    patches = args.patches.resolve()
    where = (args.checkout or patches.with_name("build") / "vllm").resolve()
    if not (args.dry_run or args.abort):
        require_editable(patches)
    if args.version is not None:
        version = args.version.removeprefix("v")
        wanted = Pin(version, args.tag or f"v{version}", args.sha256.lower())
        return moving.start(patches, where, wanted, args.source, args.dry_run)
    if args.dry_run:
        raise OverlayError("--dry-run needs a VERSION.")
    if args.resume:
        return moving.resume(Rebase.load(where), patches)
    Rebase.load(where).abort()
    print(f"{where} is back as it was.")
    return 0


class _ShowVersion(argparse.Action):
    """Unlike argparse's own, it looks nothing up for the other commands."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        version = importlib.metadata.version("vllm-overlay")
        pin = read_pin(bundled_directory())
        print(f"vllm-overlay {version}, for vLLM {pin.version}")
        parser.exit()


def _make_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-overlay", description="Take the host out of vLLM's decode loop."
    )
    parser.add_argument(
        "--version", action=_ShowVersion, nargs=0, help="show the version and exit"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        command = commands.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        command.set_defaults(run=run)
        return command

    parsers = {
        run: add(run) for run in (apply, revert, status, checkout, export, rebase)
    }
    for command in parsers.values():
        command.add_argument(
            "--patches",
            type=Path,
            default=bundled_directory(),
            metavar="DIR",
            help="the series to use (default: this package's)",
        )
    for run in apply, revert, status:
        parsers[run].add_argument(
            "--target",
            type=Path,
            metavar="DIR",
            help="a folder that holds vllm/ (default: the installed vLLM)",
        )
    parsers[status].add_argument("--json", action="store_true", help="print JSON")
    for run in checkout, export:
        parsers[run].add_argument("dest", type=Path, metavar="DEST")
    parsers[export].add_argument(
        "--force", action="store_true", help="overwrite patches that have changed since"
    )
    parsers[checkout].add_argument(
        "--from",
        dest="source",
        help="a vLLM git URL, clone or archive (default: the pinned sdist)",
    )
    parsers[checkout].add_argument(
        "--group",
        dest="groups",
        action="append",
        metavar="NAME",
        help="take only this group of patches; may be repeated (default: all)",
    )

    _add_rebase_options(parsers[rebase])
    add_check_options(add(check))
    add_verify_options(add(verify))
    add_bench_options(add(bench), argv)
    return parser


def _add_rebase_options(command: argparse.ArgumentParser) -> None:
    action = command.add_mutually_exclusive_group(required=True)
    action.add_argument("version", nargs="?", metavar="VERSION", help="such as 0.37.0")
    action.add_argument(
        "--continue", dest="resume", action="store_true", help="go on after a conflict"
    )
    action.add_argument("--abort", action="store_true", help="give up a rebase")
    command.add_argument("--dry-run", action="store_true", help="only report")
    command.add_argument(
        "--from",
        dest="source",
        help="a vLLM git URL, clone or archive (default: the index's sdist)",
    )
    command.add_argument("--tag", help="the git tag (default: vVERSION)")
    command.add_argument("--sha256", default="", help="what the archive must hash to")
    command.add_argument(
        "--checkout",
        type=Path,
        metavar="DIR",
        help="where to work (default: build/vllm, beside patches/)",
    )


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _make_parser(argv)
    args, unknown = parser.parse_known_args(argv)
    if unknown and args.run not in (bench, check, verify):
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.serve_flags = unknown
    try:
        return args.run(args)
    except (OverlayError, OSError) as error:
        print(f"vllm-overlay: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
