"""vLLM as it ships, beside the patched one, since some patches speed up stock too."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import platformdirs
from xxhash import xxh3_64_hexdigest

from vllm_overlay.series.files import locked, replace_files
from vllm_overlay.series.install import shipped_files
from vllm_overlay.series.patches import bundled_directory, read_series
from vllm_overlay.series.target import find_target


def shipped_vllm() -> Path:
    """A folder from which Python imports it: links, and the files that were patched.

    Its path keys vLLM's compile cache, so it stays the same from run to run.
    """
    series = read_series(bundled_directory())
    target = find_target(None, series.pin.version)
    files = shipped_files(target, series)
    installed_at = (target.root / "vllm" / "__init__.py").stat().st_mtime_ns
    key = xxh3_64_hexdigest(repr((target, installed_at, sorted(files))).encode())
    root = platformdirs.user_cache_path("vllm-overlay") / "stock" / key
    root.mkdir(parents=True, exist_ok=True)
    with locked(root):
        if not (done := root / "complete").exists():
            shutil.rmtree(root / "vllm", ignore_errors=True)
            shutil.copytree(
                target.root / "vllm", root / "vllm", copy_function=os.symlink
            )
            writes = [(root / name, content) for name, content in files.items()]
            replace_files(root, [*writes, (done, b"")])
    return root


def stock_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What to add to `base`."""
    paths = filter(None, [str(shipped_vllm()), base.get("PYTHONPATH")])
    return {"VLLM_OVERLAY": "0", "PYTHONPATH": os.pathsep.join(paths)}
