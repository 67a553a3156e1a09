"""Finds a vLLM tree, and reads from its files what has been applied to it."""

import enum
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.change import blob_hash
from vllm_overlay.series.patches import Series, bundled_directory, read_series
from vllm_overlay.series.presence import lacks_a_patch
from vllm_overlay.series.record import read_record


class State(enum.StrEnum):
    CLEAN = "clean"  # as vLLM ships it
    APPLIED = "applied"  # as this series leaves it
    OUTDATED = "outdated"  # as another series, or an interrupted run, left it
    MODIFIED = "modified"  # none of these


@dataclass(frozen=True)
class Target:
    root: Path  # the folder that holds `vllm/`
    version: str  # without a local suffix such as "+cu129"

    def read(self, name: str) -> bytes | None:
        try:
            return (self.root / name).read_bytes()
        except FileNotFoundError:
            return None


@dataclass(frozen=True)
class Status:
    state: State
    files: dict[str, State]

    def names(self, *states: State) -> list[str]:
        return [name for name, state in self.files.items() if state in states]


def find_target(root: Path | None, pinned_version: str) -> Target:
    """The tree in `root`, or else the vLLM that this Python would import."""
    if root is None:
        spec = importlib.util.find_spec("vllm")
        if spec is None or spec.origin is None:
            raise OverlayError(
                "vLLM is not installed in this Python environment. Run "
                f"`pip install vllm=={pinned_version}`, or pass --target."
            )
        root = Path(spec.origin).parents[1]
    if not (root / "vllm" / "__init__.py").is_file():
        raise OverlayError(
            f"{root} holds no vllm/ package. Pass --target the folder above vllm/."
        )
    version_file = root / "vllm" / "_version.py"
    if not version_file.exists():  # An unbuilt git clone: only its hashes can tell.
        return Target(root.resolve(), pinned_version)
    source = version_file.read_text(encoding="utf-8", errors="replace")
    found = re.search(r"__version__ =.*?['\"]([^'\"+]+)", source)
    return Target(root.resolve(), found[1] if found else "of unknown version")


def require_pinned_version(target: Target, series: Series) -> None:
    if target.version != series.pin.version:
        raise OverlayError(
            f"{target.root} holds vLLM {target.version}, but the patches are for "
            f"{series.pin.version}. Run `pip install vllm=={series.pin.version}`."
        )


def read_status(target: Target, series: Series | None) -> Status:
    """Classify each file that the series or the record names.

    Without a series, whatever the record knows of counts as outdated.
    """
    record = read_record(target.root, target.version)
    changes = series.changes if series else {}
    files = {}
    for name in sorted(changes.keys() | record.keys()):
        known: dict[str, State] = {}  # Later entries win.
        if recorded := record.get(name):
            known |= dict.fromkeys(recorded.patched, State.OUTDATED)
            known[blob_hash(recorded.base)] = State.CLEAN
        if name in changes:
            known[changes[name][0].before] = State.CLEAN
            known[changes[name][-1].after] = State.APPLIED
        state = known.get(blob_hash(target.read(name)), State.MODIFIED)
        if name in changes or state != State.CLEAN:
            files[name] = state

    states = set(files.values()) or {State.CLEAN}
    if State.MODIFIED in states:
        return Status(State.MODIFIED, files)
    return Status(states.pop() if len(states) == 1 else State.OUTDATED, files)


def files_lacking_patches(target: Target, series: Series, status: Status) -> list[str]:
    """Edits on top of the patches are allowed: that is how new patches are written."""
    lacking = status.names(State.CLEAN, State.OUTDATED)
    edited = [name for name in status.names(State.MODIFIED) if name in series.changes]
    record = read_record(target.root, target.version) if edited else {}
    for name in edited:
        changes = series.changes[name]
        on_old_series = name in record and changes[-1].after not in record[name].patched
        if on_old_series or lacks_a_patch(target.read(name), changes):
            lacking.append(name)
    return sorted(lacking)


def way_to_restore(target: Target) -> str:
    return (
        "Save your edits, then restore the files, for example with "
        f"`pip install --force-reinstall --no-deps vllm=={target.version}`."
    )


def why_unpatched() -> str | None:
    """Why the vLLM that this Python imports cannot run the overlay, if it cannot."""
    try:
        series = read_series(bundled_directory())
        target = find_target(None, series.pin.version)
        require_pinned_version(target, series)
        status = read_status(target, series)
        lacking = files_lacking_patches(target, series, status)
    except (OverlayError, OSError) as error:
        return f"{str(error).removesuffix('.')}. Then run `vllm-overlay apply`."
    if status.state == State.CLEAN:
        return "this vLLM lacks its patches. Run `vllm-overlay apply`."
    if not lacking:
        return None
    lacking.sort(key=lambda name: status.files[name] != State.MODIFIED)
    more = f" and {len(lacking) - 3} more files" if len(lacking) > 3 else ""
    why = f"patches are missing from {', '.join(lacking[:3])}{more}."
    if status.state == State.MODIFIED:  # `apply` would refuse.
        return f"{why} {way_to_restore(target)} Then run `vllm-overlay apply`."
    return f"{why} Run `vllm-overlay apply`."
