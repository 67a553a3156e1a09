"""Reads `patches/`, and checks that its patches are whole and fit together."""

import json
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.change import (
    REEXPORT,
    Change,
    blob_hash,
    parse_patch,
    stays_inside,
)

# Nothing in a patch marks its end, or says what it builds on. So `export` notes here
# which files each one changes.
MANIFEST_NAME = "manifest.json"
VERSION = re.compile(r"\d[\w.!+]*")
_GROUP_TRAILER = re.compile(r"^Patch-Group: *(\S+)", re.MULTILINE)
_PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Pin:
    version: str
    tag: str
    sdist_sha256: str  # empty if the release came from git

    def written_into(self, toml: str) -> str:
        """The text of a `pin.toml` with these values, and its comments as they were."""
        for key, value in vars(self).items():
            setting = rf"""(?m)^(\s*["']?{key}["']?\s*=\s*)("{{3}}|'{{3}}|["']).*?\2"""
            literal = json.dumps(value).replace("\\", r"\\")
            toml = re.sub(setting, rf"\g<1>{literal}", toml)
        return toml


@dataclass(frozen=True)
class Series:
    pin: Pin
    texts: dict[str, str]  # patch file name -> its text, in order
    changes: dict[str, list[Change]]  # path in `vllm/` -> its changes, in order

    def applied_to(self, bases: dict[str, bytes | None]) -> dict[str, bytes | None]:
        files = dict(bases)
        for path, changes in self.changes.items():
            if blob_hash(files[path]) != changes[0].before:
                raise OverlayError(
                    f"{changes[0].patch_name} does not start from vLLM's own {path}. "
                    "Is a patch missing from `series`?"
                )
            for change in changes:
                files[path] = change.apply(files[path])
        return files

    def groups(self) -> dict[str, str | None]:
        """Each patch's group. It is in the message, so it goes where git takes that."""
        groups = {}
        for name, text in self.texts.items():
            found = _GROUP_TRAILER.search(text.partition("\ndiff --git ")[0])
            groups[name] = found[1] if found else None
        return groups

    def names_in(self, groups: Collection[str]) -> list[str]:
        """The patches of `groups`, in the series' order."""
        group_of = self.groups()
        known = dict.fromkeys(filter(None, group_of.values()))
        if unknown := [group for group in groups if group not in known]:
            raise OverlayError(
                f"The series has no group {unknown[0]!r}. Its groups are: "
                f"{', '.join(known) or 'none'}."
            )
        return [name for name, group in group_of.items() if group in groups]

    def manifest(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {name: [] for name in self.texts}
        for path, changes in sorted(self.changes.items()):
            for change in changes:
                paths[change.patch_name].append(path)
        return paths


def bundled_directory() -> Path:
    """`patches/` inside the installed package, or beside it in a clone."""
    in_wheel = _PACKAGE / "patches"
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "patches"


def require_editable(directory: Path) -> None:
    if directory.resolve().is_relative_to(_PACKAGE):
        raise OverlayError(
            f"{directory} is part of the installed package, so the next install would "
            "undo any change. Pass --patches a copy of it, or work in a clone."
        )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OverlayError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise OverlayError(f"Cannot read {path}: {error}. Save it as UTF-8.") from error


def read_pin(directory: Path) -> Pin:
    path = directory / "pin.toml"
    try:
        settings = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise OverlayError(f"{path} is not valid TOML: {error}.") from error
    if settings.keys() != {"version", "tag", "sdist_sha256"}:
        raise OverlayError(
            f"{path} must set version, tag and sdist_sha256, but it sets "
            f"{', '.join(settings) or 'nothing'}."
        )
    pin = Pin(**settings)
    for key, value in vars(pin).items():
        if not (isinstance(value, str) and re.fullmatch(r"[!-~]*", value)):
            raise OverlayError(f"{path}: {key} is {value!r}, not one word in quotes.")
    if not VERSION.fullmatch(pin.version):
        raise OverlayError(f"{path}: {pin.version!r} is not a version, such as 0.37.0.")
    return Pin(pin.version, pin.tag, pin.sdist_sha256.lower())


def entry_of(line: str) -> str:
    """A list has one entry a line. `#` begins a comment."""
    return line.partition("#")[0].strip().removeprefix("./")


def read_list(path: Path) -> list[str]:
    entries = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (entry := entry_of(line)).isprintable():
            raise OverlayError(
                f"{path}, line {number}: {entry[:80]!r} has a control character. "
                "Save the file as plain UTF-8 text."
            )
        entries += [entry] if entry else []
    return entries


def read_series(directory: Path) -> Series:
    listing = directory / "series"
    texts = {}
    for name in read_list(listing):
        if name in texts:
            raise OverlayError(f"{listing} lists {name} twice.")
        if not stays_inside(name):
            raise OverlayError(f"{listing} lists {name}, which is outside its folder.")
        if not (directory / name).is_file():
            raise OverlayError(f"{listing} lists {name!r}, but there is no such file.")
        texts[name] = read_text(directory / name).removesuffix("\n") + "\n"
    return parse_series(read_pin(directory), texts, _read_manifest(directory))


def parse_series(
    pin: Pin, texts: dict[str, str], manifest: dict[str, list[str]]
) -> Series:
    changes: dict[str, list[Change]] = {}
    for name, text in texts.items():
        parsed = parse_patch(name, text)
        if lost := set(manifest.get(name, ())) - {c.diff.path for c in parsed}:
            raise OverlayError(
                f"{name} is cut short: {MANIFEST_NAME} says that it also changes "
                f"{', '.join(sorted(lost))}. {REEXPORT}"
            )
        for change in parsed:
            earlier = changes.setdefault(change.diff.path, [])
            _require_to_follow(change, earlier, manifest)
            earlier.append(change)
    return Series(pin, texts, changes)


def _require_to_follow(
    change: Change, earlier: list[Change], manifest: dict[str, list[str]]
) -> None:
    """`earlier` is what the series has done to the same file so far."""
    name, path = change.patch_name, change.diff.path
    if earlier and earlier[-1].after == change.before:
        return
    exported = [patch for patch, paths in manifest.items() if path in paths]
    needed = exported[: exported.index(name)] if name in exported else []
    if left_out := [x for x in needed if x not in (c.patch_name for c in earlier)]:
        raise OverlayError(
            f"{name} builds on what {left_out[-1]} does to {path}, but `series` does "
            "not list that before it. Put it back. To remove or move a patch, do so "
            "to its commit in a checkout, and export."
        )
    if earlier:
        raise OverlayError(
            f"{name} does not start from the {path} that {earlier[-1].patch_name} "
            f"leaves. Is a patch missing from `series`? {REEXPORT}"
        )


def _read_manifest(directory: Path) -> dict[str, list[str]]:
    path = directory / MANIFEST_NAME
    try:
        manifest = json.loads(read_text(path)) if path.exists() else {}
        return {name: list(map(str, paths)) for name, paths in manifest.items()}
    except (AttributeError, TypeError, ValueError) as error:
        raise OverlayError(
            f"{path} is damaged ({error}). Delete it, and the next export writes it."
        ) from error
