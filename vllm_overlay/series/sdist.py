"""Fetches the pinned source distribution through the user's package index."""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from platformdirs import user_cache_path
from unearth import PackageFinder, UnpackError
from unearth.preparer import download_link

from vllm_overlay.errors import OverlayError
from vllm_overlay.series.patches import Pin


def fetch_sdist(pin: Pin) -> Path:
    """A pin with no hash takes what the index has, and checks the index's own hash."""
    cache = user_cache_path("vllm-overlay", ensure_exists=True)
    cached = cache / f"vllm-{pin.version}.tar.gz"
    if cached.exists() and sha256_of(cached) == pin.sdist_sha256:
        return cached

    finder = PackageFinder(
        index_urls=_configured_indexes(), no_binary=["vllm"], ignore_compatibility=True
    )
    way_out = "Check your package index, or pass --from a vLLM clone or archive."
    with tempfile.TemporaryDirectory(dir=cache) as folder:
        try:
            package = finder.find_best_match(f"vllm=={pin.version}").best
            if package is None:
                raise OverlayError(f"Found no sdist of vllm {pin.version}. {way_out}")
            download = download_link(finder.session, package.link, Path(folder))
        except (OSError, UnpackError) as error:
            raise OverlayError(f"Cannot download vLLM: {error}. {way_out}") from error
        if pin.sdist_sha256 not in ("", found := sha256_of(download)):
            raise OverlayError(
                f"The sdist of vllm {pin.version} has sha256 {found}, but the pin "
                f"says {pin.sdist_sha256}. {way_out}"
            )
        if download.parent != Path(folder):  # An index on disk is not ours to move.
            return download
        return download.replace(cached)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _configured_indexes() -> list[str]:
    """The index that uv's or pip's settings name. None means PyPI."""
    for name in "UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL":
        if url := os.environ.get(name):
            return [url]
    ask_pip = [sys.executable, "-m", "pip", "config", "get", "global.index-url"]
    return subprocess.run(ask_pip, capture_output=True, text=True).stdout.split()
