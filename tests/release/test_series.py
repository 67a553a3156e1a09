"""The real series, on real releases."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.series.conftest import cli, read_files
from vllm_overlay.series.patches import bundled_directory, read_series

SERIES = read_series(bundled_directory())
# A process that has imported torch forks for each commit, and imports vLLM there.
IMPORT_EACH = """
import importlib, os, subprocess, sys
import torch, transformers.modeling_utils
def git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True).split()
for commit in git("rev-list", "--reverse", "overlay-base..HEAD"):
    git("checkout", "--quiet", commit)
    if not os.fork():
        changed = git("show", "--name-only", "--format=", commit)
        for path in "vllm/v1/engine/core.py", *changed:
            name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            assert importlib.import_module(name).__file__.startswith(os.getcwd())
        print("imported", commit, flush=True)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(commit)
"""


def test_every_patched_file_has_upstream_tests():
    listed = tomllib.loads(
        (Path(__file__).parents[1] / "upstream/files.toml").read_text()
    )
    assert {f"vllm/{name}" for name in listed} == SERIES.changes.keys()


@pytest.mark.release
def test_vllm_imports_after_every_prefix(tmp_path, monkeypatch):
    assert cli("checkout", tmp_path / "vllm") == 0
    monkeypatch.setenv("VLLM_OVERLAY", "0")
    command = [sys.executable, "-c", IMPORT_EACH]
    result = subprocess.run(
        command, cwd=tmp_path / "vllm", capture_output=True, text=True
    )
    assert result.stdout.count("imported") == len(SERIES.texts), result.stderr


@pytest.mark.release
def test_a_dry_run_onto_an_earlier_release_reports_each_patch_and_the_drift(
    tmp_path, capsys
):
    before = read_files(bundled_directory())
    cli("rebase", "0.35.0", "--dry-run", "--checkout", tmp_path / "unused")
    output = capsys.readouterr().out
    assert read_files(bundled_directory()) == before
    assert list(tmp_path.iterdir()) == []
    rows = re.findall(
        r"^ +\d+ .* (clean|merged|upstream|conflict)\b", output, re.MULTILINE
    )
    assert len(rows) == len(SERIES.texts)
    assert re.search(
        r"^changed: vllm\.v1\.worker\.gpu\.model_runner:", output, re.MULTILINE
    )
