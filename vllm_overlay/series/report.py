"""What a rebase ends with: a short summary, worst first, and a file with the rest."""

import collections
from pathlib import Path

from platformdirs import user_cache_path
from rich import box
from rich.console import Console
from rich.table import Table

from vllm_overlay.series.checkout import borrow_wheel_files
from vllm_overlay.series.drift import Drift, find_drift, read_watched
from vllm_overlay.series.git import git
from vllm_overlay.series.importing import (
    ImportFailure,
    find_import_failures,
    module_name,
    overlay_modules,
)
from vllm_overlay.series.patches import bundled_directory, read_series
from vllm_overlay.series.rebase import CONFLICT, Rebase

_SUMMARY_LINES = 15


def print_table(rebase: Rebase) -> None:
    table = Table("#", "patch", "outcome", "conflicts", box=box.SIMPLE_HEAD)
    for number, row in enumerate(rebase.table(), 1):
        table.add_row(str(number), row.subject, row.outcome, "\n".join(row.files))
    Console(markup=False, highlight=False, emoji=False, width=160).print(table)


def report(rebase: Rebase, patches: Path) -> bool:
    """Returns whether the result imports."""
    print_table(rebase)
    watched = patches / "watched"
    drifts = find_drift(rebase.checkout, rebase.old_base, rebase.new_base, watched)
    failures = _find_import_failures(rebase)
    path = user_cache_path("vllm-overlay", ensure_exists=True)
    path /= f"rebase-{rebase.old_version}-to-{rebase.pin.version}.diff"
    details = [f"import error: {x.place}\n{x.traceback}" for x in failures]
    details += [f"{x.change}: {x.name}\n{x.diff}" for x in drifts]
    path.write_text("".join(f"{x.rstrip()}\n\n" for x in details), encoding="utf-8")

    if not read_watched(watched):
        print(f"{watched} lists nothing, so no drift can be found.")
    findings = _rank(rebase, failures, drifts)
    counts = collections.Counter(kind for kind, _ in findings)
    tally = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"To look at, worst first: {tally or 'nothing'}.")
    for kind, what in findings[:_SUMMARY_LINES]:
        print(f"  {kind}: {what}")
    if findings:
        print(f"Every diff and traceback is in {path}")
    if failures:
        print(f"The overlay does not import on vLLM {rebase.pin.version}.")
    return not failures


def _rank(
    rebase: Rebase, failures: list[ImportFailure], drifts: list[Drift]
) -> list[tuple[str, str]]:
    return [
        *(("import error", f"{x.place}: {x.error}") for x in failures),
        *((CONFLICT, x.subject) for x in rebase.rows if x.outcome == CONFLICT),
        *((x.change, x.name) for x in drifts),
    ]


def _find_import_failures(rebase: Rebase) -> list[ImportFailure]:
    def changed(*commits: str) -> list[str]:
        diff = "diff", "--name-only", "--diff-filter=d", *commits, "--", "vllm/*.py"
        return git(rebase.checkout, *diff).splitlines()

    modules = [module_name(Path(x)) for x in changed(rebase.new_base, rebase.head)]
    # A series that shares no file with the overlay's is not there to carry the overlay.
    patched = changed(rebase.old_base, (rebase.commits or [rebase.old_base])[-1])
    if read_series(bundled_directory()).changes.keys() & patched:
        print("Importing the overlay on the result.", flush=True)
        modules += overlay_modules()
        borrow_wheel_files(rebase.checkout, rebase.old_version, rebase.old_base)
        borrow_wheel_files(rebase.checkout, rebase.pin.version, rebase.new_base)
    return find_import_failures(rebase.checkout, modules)
