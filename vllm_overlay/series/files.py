"""Replaces a set of files so that each is always whole."""

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator, Sequence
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


def copy_access(model: Path, path: Path) -> None:
    """Give `path` the mode of `model`, and its owner if this user may."""
    shutil.copymode(model, path)
    with contextlib.suppress(OSError):
        os.chown(path, model.stat().st_uid, model.stat().st_gid)


def replace_files(
    root: Path, writes: Sequence[Write], model: Path | None = None
) -> None:
    """Write every new file in full, and only then rename them into place, in order.

    A full disk or a read-only folder therefore changes nothing. Nothing is written in
    place, because uv hard-links site-packages to a cache that other environments share.
    A file keeps its access rights. New files and folders take those of `model` and its
    folder, or else follow the umask. Hold the lock on `root`.
    """
    staging = root / ".vllm-overlay-staging"
    shutil.rmtree(staging, ignore_errors=True)  # Left by a killed run.
    if not writes:
        return
    staging.mkdir()
    try:
        for index, (path, content) in enumerate(writes):
            for folder in reversed([p for p in path.parents if not p.exists()]):
                folder.mkdir()
                if model:
                    copy_access(model.parent, folder)
            if not os.access(path.parent, os.W_OK):
                raise PermissionError(errno.EACCES, f"{path.parent} is read-only")
            with (staging / str(index)).open("wb") as file:
                file.write(content or b"")
                file.flush()
                os.fsync(file.fileno())
            if original := path if path.exists() else model:
                copy_access(original, Path(file.name))
        for index, (path, content) in enumerate(writes):
            # Python would trust bytecode whose source has the same size and second.
            for bytecode in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                with contextlib.suppress(PermissionError):
                    bytecode.unlink()
            if content is None:
                path.unlink(missing_ok=True)
            else:
                (staging / str(index)).replace(path)
    finally:
        shutil.rmtree(staging)
