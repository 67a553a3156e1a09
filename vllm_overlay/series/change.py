"""Parses one patch, and applies one file's changes exactly."""

import hashlib
import io
import re
from dataclasses import dataclass

from unidiff import PatchedFile, PatchSet, UnidiffParseError

from vllm_overlay.errors import OverlayError

ABSENT = "0" * 40  # git's hash for a file that does not exist
REEXPORT = (
    "Patches are not edited by hand: restore it, or write it again with "
    "`vllm-overlay export --force`."
)
_INDEX_LINE = re.compile(r"^index ([0-9a-f]{40})\.\.([0-9a-f]{40})", re.MULTILINE)
_TRAILER = re.compile(r"^Upstream-Status: \S", re.MULTILINE)


def blob_hash(content: bytes | None) -> str:
    """Git's hash of a file, as the `index` lines of a patch give it."""
    if content is None:
        return ABSENT
    blob = b"blob %d\0%s" % (len(content), content)
    return hashlib.sha1(blob, usedforsecurity=False).hexdigest()


def stays_inside(path: str) -> bool:
    """Whether a path is a plain way down from its folder."""
    return path.isprintable() and not {"", ".", "..", ".git"} & set(path.split("/"))


def is_package_path(path: str) -> bool:
    return path.startswith("vllm/") and stays_inside(path)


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
                f"names. {REEXPORT}"
            )
        return result


def parse_patch(name: str, text: str) -> list[Change]:
    """Its changes to `vllm/`. An install has nothing else, such as `tests/`."""
    message, marker, diffs = text.partition("\ndiff --git ")
    if not marker:
        raise OverlayError(f"{name} changes no file, or is cut short. {REEXPORT}")
    if not _TRAILER.search(message):
        raise OverlayError(
            f"{name} has no `Upstream-Status:` trailer. Add one to its commit message."
        )
    try:
        files = PatchSet(marker.lstrip() + diffs)
    except UnidiffParseError as error:
        raise OverlayError(f"{name} is damaged ({error}). {REEXPORT}") from error
    if len(files) != text.count(marker):
        raise OverlayError(f"{name} is damaged, or cut short. {REEXPORT}")

    changes = []
    for diff in files:
        # Git puts quotes around a path that it had to escape.
        sides = {diff.source_file, diff.target_file} - {"/dev/null"}
        paths = [re.sub(r'^"?([ab]/)?', "", side) for side in sorted(sides)]
        if outside := [path for path in paths if not stays_inside(path)]:
            raise OverlayError(
                f"{name} changes {outside[0]!r}, which is outside vLLM's tree. "
                f"{REEXPORT}"
            )
        if not any(map(is_package_path, paths)):
            continue
        hashes = _INDEX_LINE.search(str(diff.patch_info))
        is_text = not (diff.is_binary_file or diff.is_symlink or diff.is_submodule)
        if hashes is None or not is_text or set(paths) != {diff.path}:
            raise OverlayError(
                f"{name}: the change to {diff.path} is not a text change to one file, "
                f"with full hashes. {REEXPORT}"
            )
        if not diff and {hashes[1], hashes[2]} != {ABSENT, blob_hash(b"")}:
            raise OverlayError(f"{name} is cut short in {diff.path}. {REEXPORT}")
        changes.append(Change(name, diff, hashes[1], hashes[2]))
    return changes
