"""Writes a checkout's commits back to `patches/`."""

import tempfile
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.files import Write, locked, replace_files
from vllm_overlay.series.git import BASE_REF, SAVED_REF, git, require_checkout
from vllm_overlay.series.patches import Pin, parse_series, read_pin

# Everything that git's version or a repository's settings could vary is spelled out.
_FORMAT = (
    *("--quiet", "--zero-commit", "--no-signature", "--no-numbered", "--no-stat"),
    *("--full-index", "--no-renames", "--unified=3", "--diff-algorithm=myers"),
    *("--indent-heuristic", "--src-prefix=a/", "--dst-prefix=b/"),
    *("--subject-prefix=PATCH", "--suffix=.patch"),
)


def export_series(checkout: Path, directory: Path) -> list[str]:
    """Returns the names of the patches, in order."""
    pin = read_pin(directory)
    require_checkout(checkout)
    texts = format_series(checkout, pin, BASE_REF)
    write_series(directory, texts)
    git(checkout, "update-ref", SAVED_REF, "HEAD")
    return list(texts)


def format_series(checkout: Path, pin: Pin, base: str) -> dict[str, str]:
    """The text of each commit since `base`, by the name of its patch."""
    commits = f"{base}..HEAD"
    if git(checkout, "rev-list", "--merges", commits):
        raise OverlayError(
            f"{checkout} has a merge commit, which no patch can hold. "
            "Flatten it with `git rebase overlay-base`."
        )
    with tempfile.TemporaryDirectory() as folder:
        git(checkout, "format-patch", *_FORMAT, "--output-directory", folder, commits)
        paths = sorted(Path(folder).iterdir())
        texts = {path.name: path.read_text(encoding="utf-8") for path in paths}
    parse_series(pin, texts)  # Refuses what `apply` could not use.
    return texts


def write_series(directory: Path, texts: dict[str, str]) -> None:
    writes: list[Write] = [(directory / name, texts[name].encode()) for name in texts]
    writes.append((directory / "series", "".join(f"{n}\n" for n in texts).encode()))
    with locked(directory):
        dropped = [p for p in directory.glob("[0-9]*.patch") if p.name not in texts]
        replace_files(directory, writes + [(path, None) for path in dropped])
