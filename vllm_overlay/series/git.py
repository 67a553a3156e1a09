"""Runs git so that its results depend on no one's configuration."""

import os
import subprocess
from pathlib import Path

from vllm_overlay.errors import OverlayError

BASE_REF = "refs/tags/overlay-base"  # the commit that holds unpatched vLLM
SAVED_REF = "refs/overlay/saved"  # the last commit known to be in `patches/`
REBASE_STATE = ".git/overlay-rebase.json"  # there while a rebase is under way

_REPRODUCIBLE = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"} | {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (
        ("NAME", "vllm-overlay"),
        ("EMAIL", "vllm-overlay@invalid"),
        ("DATE", "2000-01-01T00:00:00Z"),
    )
}
# A git hook exports these, and they would point git at another repository.
_LOCATING = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def git(
    repository: Path, *arguments: str, stdin: str = "", user_config: bool = False
) -> str:
    """`user_config` is for fetching, which needs credentials and proxies."""
    env = {name: value for name, value in os.environ.items() if name not in _LOCATING}
    try:
        result = subprocess.run(
            ["git", "-C", str(repository), "-c", "core.quotePath=false", *arguments],
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env=env if user_config else env | _REPRODUCIBLE,
        )
    except FileNotFoundError as error:
        raise OverlayError("This command needs git. Install it.") from error
    if result.returncode:
        raise OverlayError(
            f"`git {arguments[0]}` failed in {repository}: {result.stderr.strip()}"
        )
    return result.stdout


def succeeds(repository: Path, *arguments: str) -> bool:
    try:
        git(repository, *arguments)
    except OverlayError:
        return False
    return True


def is_ancestor(repository: Path, older: str, newer: str) -> bool:
    return succeeds(repository, "merge-base", "--is-ancestor", older, newer)


def require_checkout(destination: Path) -> None:
    """Refuse a folder that `checkout` did not make, or that has uncommitted work."""
    if not (
        (destination / ".git").exists() and git(destination, "for-each-ref", BASE_REF)
    ):
        raise OverlayError(
            f"{destination} is not a checkout made by scripts/apply.sh. "
            "Name one, or give that script a new folder."
        )
    if (destination / REBASE_STATE).exists():
        raise OverlayError(
            f"A rebase is under way in {destination}. End it with `vllm-overlay rebase "
            "--continue` or `--abort`."
        )
    if changes := git(destination, "status", "--porcelain", "--untracked-files=no"):
        raise OverlayError(
            f"{destination} has uncommitted changes. Commit or stash them:\n{changes}"
        )
