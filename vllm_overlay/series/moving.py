"""The `rebase` command: finds the new vLLM, runs a `Rebase`, and reports on it."""

import shlex
import tempfile
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.checkout import build_checkout, commit_source
from vllm_overlay.series.drift import read_watched
from vllm_overlay.series.git import SAVED_REF, git, require_checkout
from vllm_overlay.series.patches import VERSION, Pin, read_series
from vllm_overlay.series.rebase import CONFLICT, Rebase
from vllm_overlay.series.report import print_table, report
from vllm_overlay.series.sdist import fetch_sdist, sha256_of
from vllm_overlay.series.target import find_target


def start(
    patches: Path, checkout: Path, wanted: Pin, source: str | None, dry_run: bool
) -> int:
    """`wanted` has a hash only if the user gave one."""
    series = read_series(patches)
    read_watched(patches / "watched")  # A fault in it should not wait for the end.
    if not VERSION.fullmatch(wanted.version):
        raise OverlayError(f"{wanted.version!r} is not a version, such as 0.37.0.")
    if checkout.exists() and any(checkout.iterdir()):
        require_checkout(checkout)  # Before any download
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        pin, base = _fetch(scratch, wanted, source)
        if dry_run:
            original, checkout = checkout, scratch / "checkout"
            # It may hold a base that the index does not.
            if (original / ".git").exists():
                clone = "clone", "--quiet", "--shared", "--branch=overlay-base"
                git(scratch, *clone, str(original), "checkout")
                git(checkout, "update-ref", SAVED_REF, "HEAD")
        build_checkout(checkout, series, source=None)
        rebase = Rebase.begin(checkout, series.pin.version, pin, base)
        if not dry_run:
            return resume(rebase, patches)
        rebase.replay_past_conflicts()
        imports = report(rebase, patches)
        print("This was a dry run, and changed nothing.")
        return int(not imports or any(row.outcome == CONFLICT for row in rebase.rows))


def resume(rebase: Rebase, patches: Path) -> int:
    if not rebase.replay():
        print_table(rebase)
        where = f"--checkout {shlex.quote(str(rebase.checkout))}"
        print(
            f"Mend the conflict in {rebase.checkout}, and `git add` the files. To drop "
            "the patch, `git reset --hard` there. Then run one of:\n"
            f"  vllm-overlay rebase --continue {where}\n"
            f"  vllm-overlay rebase --abort {where}"
        )
        return 1
    rebase.save(patches)
    print(f"{patches} is now for vLLM {rebase.pin.version}.")
    imports = report(rebase, patches)
    rebase.end()  # Only now, so that --continue can repeat an interrupted report.
    return int(not imports)


def _fetch(scratch: Path, wanted: Pin, source: str | None) -> tuple[Pin, Path]:
    """The new pin, and a repository that holds its source."""
    version, tag, digest = wanted.version, wanted.tag, wanted.sdist_sha256
    source = source or str(fetch_sdist(wanted))
    is_archive = Path(source).is_file()
    found = sha256_of(Path(source)) if is_archive else ""
    if is_archive and digest not in ("", found):
        raise OverlayError(f"{source} has sha256 {found}, not {digest}.")
    base = commit_source(scratch, source, wanted)
    if (other := find_target(base, version).version) != version:
        raise OverlayError(f"{source} holds vLLM {other}, not {version}.")
    # Only the hash of an sdist can be checked against the index later.
    is_sdist = (base / "PKG-INFO").exists()
    return Pin(version, tag, digest or found * is_sdist), base
