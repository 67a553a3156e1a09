"""Replaces a set of files so that each is always whole."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

Write = tuple[Path, bytes | None]  # None deletes the file.


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Wait for other runs. The lock needs no write access, and a kill releases it."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def replace_files(writes: Sequence[Write]) -> None:
    """Write every new file in full, and only then rename them into place, in order.

    A full disk or a read-only folder therefore changes nothing. Nothing is written in
    place, because uv hard-links site-packages to a cache that other environments share.
    """
    staged = [_staging_path(path, index) for index, (path, _) in enumerate(writes)]
    try:
        for (path, content), temporary in zip(writes, staged):
            path.parent.mkdir(parents=True, exist_ok=True)
            # Staged for a deletion too, to prove that the folder is writable.
            with temporary.open("wb") as file:
                file.write(content or b"")
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                shutil.copymode(path, temporary)
        for (path, content), temporary in zip(writes, staged):
            # Python would trust bytecode whose source has the same size and second.
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                bytecode.unlink()
            if content is None:
                path.unlink(missing_ok=True)
            else:
                temporary.replace(path)
    finally:
        remove_staged(path for path, _ in writes)


def remove_staged(paths: Iterable[Path]) -> None:
    """Delete what was staged for these paths, by this run or by a killed one."""
    for path in paths:
        for leftover in path.parent.glob(_staging_path(path, "*").name):
            leftover.unlink()


def _staging_path(path: Path, index: int | str) -> Path:
    return path.with_name(f".{path.name}.{index}.overlay-staged")
