"""Writes a checkout's commits back to `patches/`, and loses nothing that is there."""

import json
import re
import shlex
import tempfile
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.checkout import BRANCH, commit_series, require_base
from vllm_overlay.series.files import Write, locked, replace_files
from vllm_overlay.series.git import (
    BASE_REF,
    SAVED_REF,
    git,
    is_ancestor,
    require_checkout,
    succeeds,
)
from vllm_overlay.series.listing import relist
from vllm_overlay.series.patches import (
    MANIFEST_NAME,
    Pin,
    Series,
    entry_of,
    parse_series,
    read_pin,
    read_series,
    read_text,
    require_editable,
)

_INCOMING_REF = "refs/overlay/incoming"  # `patches/`, when it has moved on
_ENDS_MESSAGE = re.compile(r"^(---(\s*$| \S)|diff -|Index: ).*", re.MULTILINE)
# Everything that git's version or a repository's settings could vary is spelled out.
_FORMAT = (
    *("--quiet", "--zero-commit", "--no-signature", "--no-numbered", "--no-stat"),
    *("--full-index", "--no-renames", "--unified=3", "--diff-algorithm=myers"),
    *("--indent-heuristic", "--src-prefix=a/", "--dst-prefix=b/"),
    *("--subject-prefix=PATCH", "--suffix=.patch"),
)


def export_series(checkout: Path, directory: Path, force: bool) -> list[str]:
    """Returns the names of the patches, in order."""
    require_editable(directory)
    pin = read_pin(directory)
    require_checkout(checkout)
    require_base(checkout, pin)
    if not succeeds(checkout, "symbolic-ref", "HEAD"):
        raise OverlayError(
            f"{checkout} is on no branch, so later patches may be missing from it. "
            f"Finish its git rebase, or run `git switch {BRANCH}` there."
        )
    series = format_series(checkout, pin, BASE_REF)
    with locked(directory):
        if not force and (directory / "series").exists():
            _require_up_to_date(checkout, directory, series)
        write_series(directory, series)
        git(checkout, "update-ref", SAVED_REF, "HEAD")
    return list(series.texts)


def format_series(checkout: Path, pin: Pin, base: str) -> Series:
    """The commits since `base`. Refuses any that its patch would not give back."""
    if git(checkout, "rev-list", "--merges", f"{base}..HEAD"):
        raise OverlayError(
            f"{checkout} has a merge commit, which no patch can hold. "
            "Flatten it with `git rebase overlay-base`."
        )
    series = parse_series(pin, _format(checkout, base, "HEAD"), manifest={})
    for name, text in series.texts.items():
        message = text.partition("\ndiff --git ")[0]
        if cut := _ENDS_MESSAGE.search(message):
            raise OverlayError(
                f"Git would end the message of {name} at the line {cut[0]!r}. "
                "Reword its commit."
            )
    return series


def _format(checkout: Path, base: str, tip: str) -> dict[str, str]:
    texts = {}
    with tempfile.TemporaryDirectory() as folder:
        git(checkout, "format-patch", *_FORMAT, "-o", folder, f"{base}..{tip}")
        for path in sorted(Path(folder).iterdir()):
            texts[path.name] = read_text(path)
            if texts[path.name].encode() != path.read_bytes():
                raise OverlayError(
                    f"The commit of {path.name} has CR line endings, which a patch "
                    "does not keep. Commit its files with LF."
                )
    return texts


def changes_since_saved(checkout: Path, found: Series) -> list[str]:
    """How `found` differs from what the checkout last read or wrote.

    If it does, `_INCOMING_REF` holds its commits.
    """
    saved = _format(checkout, BASE_REF, SAVED_REF)
    if [*found.texts.values()] == [*saved.values()]:
        return []
    # Through commits, so that a patch which another tool wrote compares the same.
    git(checkout, "update-ref", _INCOMING_REF, commit_series(checkout, found))
    incoming = _format(checkout, BASE_REF, _INCOMING_REF)
    return [
        f"  {'gone' if name not in incoming else 'changed' if name in saved else 'new'}"
        f": {name}"
        for name in incoming | saved
        if incoming.get(name) != saved.get(name)
    ]


def _require_up_to_date(checkout: Path, directory: Path, ours: Series) -> None:
    found = read_series(directory)
    if found.texts in ({}, ours.texts):
        return
    if not (changes := changes_since_saved(checkout, found)):
        return
    fork = git(checkout, "merge-base", SAVED_REF, "HEAD").strip()
    if is_ancestor(checkout, fork, _INCOMING_REF) and is_ancestor(
        checkout, _INCOMING_REF, "HEAD"
    ):
        return  # The user has rebased, as below.
    raise OverlayError(
        f"{directory} has changed since {checkout} last matched it, and an export "
        "would undo that:\n" + "\n".join(changes) + "\nTo keep both, run this and "
        f"export again:\n  git -C {shlex.quote(str(checkout))} rebase --onto "
        "overlay/incoming overlay/saved\nTo overwrite it, pass --force."
    )


def require_room(directory: Path, series: Series) -> set[str]:
    """Refuse to overwrite a file that `series` does not list. Returns those it does."""
    listed = {*map(entry_of, _read_listing(directory).splitlines())}
    for name, text in series.texts.items():
        path = directory / name
        if name not in listed and path.exists() and read_text(path) != text:
            raise OverlayError(
                f"{path} is not in `series`, and a patch of that name would "
                "overwrite it. Move it away."
            )
    return listed


def write_series(directory: Path, series: Series) -> None:
    """Hold the lock on `directory`."""
    listed = require_room(directory, series)
    texts = series.texts | {
        MANIFEST_NAME: json.dumps(series.manifest(), indent=2) + "\n",
        "series": relist(_read_listing(directory), series.groups()),
    }
    writes: list[Write] = [(directory / name, texts[name].encode()) for name in texts]
    dropped = [p for p in directory.glob("*.patch") if p.name in listed - texts.keys()]
    replace_files(directory, writes + [(path, None) for path in dropped])


def _read_listing(directory: Path) -> str:
    return read_text(path) if (path := directory / "series").exists() else ""
