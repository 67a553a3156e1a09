"""Applies and reverts the series, all or nothing.

The record goes first, and knows both the old and the new hash of every file. So
wherever a run dies, each file is in a state that the next run can name, and undo.
"""

import contextlib
import errno
from collections.abc import Iterator

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.change import blob_hash
from vllm_overlay.series.files import Write, copy_access, locked, replace_files
from vllm_overlay.series.patches import Series
from vllm_overlay.series.record import (
    RECORD_NAME,
    RecordedFile,
    encode_record,
    read_record,
)
from vllm_overlay.series.target import (
    State,
    Target,
    read_status,
    require_pinned_version,
    way_to_restore,
)


def apply_series(target: Target, series: Series) -> int:
    """Bring the target to this series. Returns the number of files changed."""
    if not series.changes:
        raise OverlayError("The series has no patch to vllm/. Check its `series` file.")
    require_pinned_version(target, series)
    with _editing(target):
        bases = _read_bases(target, series)
        wanted = series.applied_to(bases)
        record = {
            name: RecordedFile(bases[name], frozenset([blob_hash(wanted[name])]))
            for name in series.changes
        }
        return _move_to(target, bases, wanted, encode_record(target.version, record))


def revert_series(target: Target, series: Series) -> int:
    """Restore vLLM's own files. Returns the number of files changed."""
    # The record alone is enough, so a newer overlay can revert an older pin.
    if not read_record(target.root, target.version):
        require_pinned_version(target, series)
    with _editing(target):
        pinned = target.version == series.pin.version
        bases = _read_bases(target, series if pinned else None)
        return _move_to(target, bases, bases, record=None)


def shipped_files(target: Target, series: Series) -> dict[str, bytes | None]:
    """vLLM's own content of each patched file, even one that was edited since."""
    record = read_record(target.root, target.version)
    return {name: file.base for name, file in record.items()} or _read_bases(
        target, series
    )


def _read_bases(target: Target, series: Series | None) -> dict[str, bytes | None]:
    """vLLM's own content of every file that is, or will be, patched."""
    status = read_status(target, series)
    if status.state == State.MODIFIED:
        raise OverlayError(
            f"These files in {target.root} match neither vLLM {target.version} nor "
            f"its patched form: {', '.join(status.names(State.MODIFIED))}. Nothing "
            f"was changed. {way_to_restore(target)}"
        )
    record = read_record(target.root, target.version)
    bases = {}
    for name, state in status.files.items():
        content = target.read(name)
        if state == State.OUTDATED:
            content = record[name].base
        elif state == State.APPLIED and series:
            changes = series.changes[name]
            was_applied = name in record and blob_hash(content) in record[name].patched
            for change in reversed(changes):
                content = change.apply(content, reverse=True)
            # A series that has lost its first patch to a file undoes too little.
            starts = {change.before for change in changes}
            if was_applied and blob_hash(record[name].base) not in starts:
                content = record[name].base
        bases[name] = content
    return bases


def _move_to(
    target: Target,
    bases: dict[str, bytes | None],
    wanted: dict[str, bytes | None],
    record: bytes | None,
) -> int:
    record_path = target.root / RECORD_NAME
    current = {name: target.read(name) for name in wanted}
    changed = [name for name in wanted if wanted[name] != current[name]]
    writes: list[Write] = []
    if changed:
        under_way = {
            name: RecordedFile(
                base, frozenset(map(blob_hash, (current[name], wanted[name])))
            )
            for name, base in bases.items()
        }
        writes.append((record_path, encode_record(target.version, under_way)))
        writes += [(target.root / name, wanted[name]) for name in changed]
    if changed or record != target.read(RECORD_NAME):
        writes.append((record_path, record))
    # Whoever can import vLLM must be able to read the patched one, and the record.
    model = target.root / "vllm" / "__init__.py"
    replace_files(target.root, writes, model)
    if record is not None:
        with contextlib.suppress(OSError):  # The record of a read-only install stays.
            copy_access(model, record_path)

    if wrong := [name for name in changed if target.read(name) != wanted[name]]:
        raise OverlayError(
            f"Something else changed {', '.join(wrong)} during this run. "
            "See `vllm-overlay status`."
        )
    return len(changed)


@contextlib.contextmanager
def _editing(target: Target) -> Iterator[None]:
    try:
        with locked(target.root):
            yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            way_out = "Free some space and run the command again."
        else:
            way_out = "Run as its owner, or use a virtual environment of your own."
        raise OverlayError(
            f"Cannot change the vLLM in {target.root}: {error.strerror}. {way_out}"
        ) from error
