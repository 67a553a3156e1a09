"""The real series, on real releases."""

import itertools
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.series.conftest import cli, git, read_files
from vllm_overlay.series.checkout import commit_series
from vllm_overlay.series.importing import find_import_failures, overlay_modules
from vllm_overlay.series.patches import bundled_directory, read_series

SERIES = read_series(bundled_directory())
GROUPS = SERIES.groups()
# Each argument is two commits. The second is imported in a fork, with the files that it
# has changed since the first. The parent holds the libraries that vLLM needs, so that
# the forks after the first import only vLLM itself.
IMPORT_EACH = """
import contextlib, gc, importlib, os, subprocess, sys
import torch, transformers.modeling_utils
gc.disable()
def git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True).split()
for before, commit in map(str.split, sys.argv[1:]):
    git("checkout", "--quiet", commit)
    assert "vllm" not in sys.modules
    if not os.fork():
        changed = git("diff", "--name-only", before, commit, "--", "vllm/*.py")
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


def test_each_group_is_in_one_piece_and_the_docs_list_its_patches():
    page = (Path(__file__).parents[2] / "docs/patches.md").read_text()
    documented = [
        (number, section.partition("`")[0])
        for section in page.split("\n### `")[1:]
        for number in re.findall(r"^\| (\d{4}) ", section, re.MULTILINE)
    ]
    assert documented == [(name[:4], group) for name, group in GROUPS.items()]
    runs = [group for group, _ in itertools.groupby(GROUPS.values())]
    assert runs == [*dict.fromkeys(runs)]
    assert runs[0] == "fixes"


@pytest.mark.parametrize("name", SERIES.texts)
def test_a_patch_says_when_it_can_go_and_a_fix_adds_a_test(name):
    text = SERIES.texts[name]
    assert re.search(r"^Upstream-Status: .*\bwhen\s", text, re.MULTILINE)
    if GROUPS[name] == "fixes":
        assert "\n--- /dev/null\n+++ b/tests/" in text


@pytest.mark.release
def test_vllm_imports_with_a_group_alone_and_after_every_prefix(tmp_path, monkeypatch):
    checkout = tmp_path / "vllm"
    assert cli("checkout", checkout) == 0
    alone = [
        f"overlay-base {commit_series(checkout, SERIES, SERIES.names_in([group]))}"
        for group in ("fixes", "snapshots", "microbatches")
    ]
    commits = git(checkout, "rev-list", "--reverse", "overlay-base..HEAD").split()
    steps = alone + [f"{commit}~ {commit}" for commit in commits]
    monkeypatch.setenv("VLLM_OVERLAY", "0")
    command = [sys.executable, "-c", IMPORT_EACH, *steps]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert result.stdout.count("imported") == 3 + len(SERIES.texts), result.stderr
    assert find_import_failures(checkout, overlay_modules()) == []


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
