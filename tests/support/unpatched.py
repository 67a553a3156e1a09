"""vLLM as it ships, beside the patched one."""

import os
import shutil

from vllm_overlay.cli import main
from vllm_overlay.series.target import find_target


def save_unpatched(root):
    """Makes `root` a folder in which Python imports vLLM as it ships."""
    installed = find_target(None, "").root
    shutil.copytree(installed / "vllm", root / "vllm", copy_function=os.symlink)
    assert main(["revert", "--target", str(root)]) == 0
    return root
