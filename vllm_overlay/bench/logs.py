"""Keeps the servers' logs, and quotes them when something fails."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vllm_overlay.errors import OverlayError

_EXCEPTION = re.compile(r"(^|[])] )[\w.]+Error(: |$)")  # after any log prefix
_CAUSE_LINES, _TAIL_LINES, _WIDTH = 24, 16, 400


class ServerError(OverlayError):
    """Its message ends with an excerpt of the server's log."""

    def __init__(self, message: str, log: Path) -> None:
        super().__init__(f"{message}\n{excerpt(log)}")


@contextlib.contextmanager
def log_folder(wanted: Path | None) -> Iterator[Path]:
    """By default a new temporary one, which is kept unless it stays empty."""
    folder = wanted or Path(tempfile.mkdtemp(prefix="vllm-overlay-logs-"))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield folder
    finally:
        if not wanted and not any(folder.iterdir()):
            folder.rmdir()


def _read_lines(log: Path) -> list[str]:
    lines = log.read_text(errors="replace").splitlines()
    return [line[:_WIDTH] for line in lines if line.strip()]


def last_line(log: Path) -> str:
    return "".join(_read_lines(log)[-1:])[:160]


def excerpt(log: Path) -> str:
    """The tail is often the API server giving up, so the first error is shown too."""
    lines = _read_lines(log)
    tail = max(len(lines) - _TAIL_LINES, 0)
    errors = (at for at, line in enumerate(lines) if _EXCEPTION.search(line))
    cause = []
    if (at := next(errors, None)) is not None and at - _CAUSE_LINES < tail:
        end = min(at + 4, tail)
        cause = lines[max(at - _CAUSE_LINES, 0) : end] + ["..."] * (end < tail)
    return "\n    ".join([f"  From {log}:", *cause, *lines[tail:]])


@contextlib.contextmanager
def blaming(log: Path) -> Iterator[None]:
    """Goes around the use of a server, so that a failure quotes its log."""
    try:
        yield
    except ServerError:
        raise
    except TimeoutError as error:
        raise ServerError(f"{log.stem} did not answer in time.", log) from error
    except (OverlayError, OSError) as error:
        raise ServerError(f"{log.stem}: {error}", log) from error
