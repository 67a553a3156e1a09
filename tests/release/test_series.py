"""The real series, on real releases."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.series.conftest import cli, read_files
from vllm_overlay.series.importing import find_import_failures, overlay_modules
from vllm_overlay.series.patches import bundled_directory, read_series

SERIES = read_series(bundled_directory())
# Each commit is imported in a fork. The parent holds the libraries that vLLM needs, so
# that the forks after the first import only vLLM itself.
IMPORT_EACH = """
import contextlib, gc, importlib, os, subprocess, sys
import torch, transformers.modeling_utils
gc.disable()
def git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True).split()
for commit in git("rev-list", "--reverse", "overlay-base..HEAD"):
    git("checkout", "--quiet", commit)
    assert "vllm" not in sys.modules
    if not os.fork():
        changed = git("show", "--name-only", "--format=", commit, "--", "vllm/*.py")
        for path in "vllm/v1/engine/core.py", *changed:
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            assert importlib.import_module(name).__file__.startswith(os.getcwd())
        print("imported", commit, flush=True)
        with open(".git/modules.txt", "w") as file:
            print(*(x for x in sys.modules if not x.startswith("vllm")), file=file)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(commit)
    for name in open(".git/modules.txt").read().split():
        with contextlib.suppress(ImportError):  # Not all of sys.modules has a source.
            importlib.import_module(name)
"""


def test_every_patched_file_has_upstream_tests():
    listed = tomllib.loads(
        (Path(__file__).parents[1] / "upstream/files.toml").read_text()
    )
    assert {f"vllm/{name}" for name in listed} == SERIES.changes.keys()


@pytest.mark.release
def test_vllm_imports_after_every_prefix_and_the_overlay_after_the_last(
    tmp_path, monkeypatch
):
    assert cli("checkout", tmp_path / "vllm") == 0
    monkeypatch.setenv("VLLM_OVERLAY", "0")
    command = [sys.executable, "-c", IMPORT_EACH]
    result = subprocess.run(
        command, cwd=tmp_path / "vllm", capture_output=True, text=True
    )
    assert result.stdout.count("imported") == len(SERIES.texts), result.stderr
    assert find_import_failures(tmp_path / "vllm", overlay_modules()) == []


@pytest.mark.release
def test_a_dry_run_onto_an_earlier_release_reports_each_patch_and_the_drift(
    tmp_path, capsys
):
    before = read_files(bundled_directory())
    assert cli("rebase", "0.35.0", "--dry-run", "--checkout", tmp_path / "unused") == 1
    output = capsys.readouterr().out
    assert read_files(bundled_directory()) == before
    assert list(tmp_path.iterdir()) == []
    rows = re.findall(
        r"^ +\d+ .* (clean|merged|upstream|conflict)\b", output, re.MULTILINE
    )
    assert len(rows) == len(SERIES.texts)
    summary = output[output.index("To look at") :]
    assert len(summary.splitlines()) < 20
    assert "  import error: vllm_overlay/" in summary
    details = Path(re.search(r" is in (.*)", summary)[1]).read_text()
    assert "\nchanged: vllm.v1.worker.gpu.model_runner:" in details
