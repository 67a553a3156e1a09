"""Reads `patches/`, and applies one file's changes exactly."""

import hashlib
import io
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from unidiff import PatchedFile, PatchSet, UnidiffParseError

from vllm_overlay.errors import OverlayError

ABSENT = "0" * 40  # git's hash for a file that does not exist
_INDEX_LINE = re.compile(r"^index ([0-9a-f]{40})\.\.([0-9a-f]{40})", re.MULTILINE)
_TRAILER = re.compile(r"^Upstream-Status: \S", re.MULTILINE)
_REEXPORT = "Patches are not edited by hand: write them with `vllm-overlay export`."


def blob_hash(content: bytes | None) -> str:
    """Git's hash of a file, as the `index` lines of a patch give it."""
    if content is None:
        return ABSENT
    blob = b"blob %d\0%s" % (len(content), content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()


@dataclass(frozen=True)
class Pin:
    version: str
    tag: str
    sdist_sha256: str  # empty if the release came from git

    def to_toml(self) -> str:
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in vars(self).items())
        return "# The vLLM release that the series applies to.\n" + "".join(lines)


@dataclass(frozen=True)
class Change:
    """What one patch does to one file."""

    patch_name: str
    diff: PatchedFile
    before: str
    after: str

    def apply(self, content: bytes | None, reverse: bool = False) -> bytes | None:
        """Splice hunks in at their line numbers. The hash vouches for the context."""
        lines = io.BytesIO(content or b"").readlines()
        for hunk in reversed(self.diff):
            if reverse:
                start, length = hunk.target_start, hunk.target_length
            else:
                start, length = hunk.source_start, hunk.source_length
            start -= length > 0  # An empty range names the line before it.
            new: list[bytes] = []
            kept = False
            for line in hunk:
                if line.line_type == "\\" and kept:  # "No newline at end of file"
                    new[-1] = new[-1].removesuffix(b"\n")
                kept = line.line_type in (" ", "-" if reverse else "+")
                if kept:
                    new.append(line.value.encode())
            lines[start : start + length] = new
        expected = self.before if reverse else self.after
        result = None if expected == ABSENT else b"".join(lines)
        if blob_hash(result) != expected:
            raise OverlayError(
                f"{self.patch_name} does not give the {self.diff.path} that its hash "
                f"names. {_REEXPORT}"
            )
        return result


@dataclass(frozen=True)
class Series:
    pin: Pin
    texts: dict[str, str]  # patch file name -> its text, in order
    # Path -> its changes, in order. Only `vllm/` is here: an install has no `tests/`.
    changes: dict[str, list[Change]]


def bundled_directory() -> Path:
    """`patches/` inside the installed package, or beside it in a clone."""
    package = Path(__file__).resolve().parents[1]
    in_wheel = package / "patches"
    return in_wheel if in_wheel.is_dir() else package.parent / "patches"


def is_package_path(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return parts[:1] == ("vllm",) and ".." not in parts


def read_pin(directory: Path) -> Pin:
    path = directory / "pin.toml"
    try:
        return Pin(**tomllib.loads(_read(path)))
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise OverlayError(
            f"{path} must set version, tag and sdist_sha256: {error}"
        ) from error


def read_list(path: Path) -> list[str]:
    """One entry a line. `#` begins a comment."""
    lines = _read(path).splitlines()
    return [entry for line in lines if (entry := line.partition("#")[0].strip())]


def read_series(directory: Path) -> Series:
    names = read_list(directory / "series")
    texts = {}
    for name in names:
        if name in texts:
            raise OverlayError(f"{directory / 'series'} lists {name} twice.")
        texts[name] = _read(directory / name)
    return parse_series(read_pin(directory), texts)


def parse_series(pin: Pin, texts: dict[str, str]) -> Series:
    changes: dict[str, list[Change]] = {}
    for name, text in texts.items():
        for change in _parse_patch(name, text):
            earlier = changes.setdefault(change.diff.path, [])
            if earlier and earlier[-1].after != change.before:
                raise OverlayError(
                    f"{name} does not start from the {change.diff.path} that "
                    f"{earlier[-1].patch_name} leaves. {_REEXPORT}"
                )
            earlier.append(change)
    return Series(pin, texts, changes)


def _parse_patch(name: str, text: str) -> list[Change]:
    message, marker, diffs = text.partition("\ndiff --git ")
    if not _TRAILER.search(message):
        raise OverlayError(
            f"{name} has no `Upstream-Status:` trailer. Add one to its commit message."
        )
    try:
        files = PatchSet(marker.lstrip() + diffs)
    except UnidiffParseError as error:
        raise OverlayError(f"{name} is damaged ({error}). {_REEXPORT}") from error
    changes = []
    for diff in files:
        if not is_package_path(diff.path):
            continue
        hashes = _INDEX_LINE.search(str(diff.patch_info))
        if hashes is None or diff.is_binary_file:
            raise OverlayError(
                f"{name}: the change to {diff.path} is not a text change with full "
                f"hashes. {_REEXPORT}"
            )
        changes.append(Change(name, diff, hashes[1], hashes[2]))
    return changes


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise OverlayError(f"Cannot read {path}: {error}") from error
