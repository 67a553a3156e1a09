"""The commands as a wheel installs them, on a copy of real vLLM's patched files."""

import importlib.metadata
import io
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.series.conftest import cli, read_files, sources, write_files
from vllm_overlay.series.patches import bundled_directory, read_series
from vllm_overlay.series.target import find_target

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "977bf2d"
SERIES = read_series(bundled_directory())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(
        directory=str(folder), versions=["standard"]
    )
    zipfile.ZipFile(wheel).extractall(site := folder / "site")
    installed = find_target(None, "")
    names = ["vllm/__init__.py", "vllm/_version.py", *SERIES.changes]
    write_files(site, {name: installed.read(name).decode() for name in names})
    write_files(site, {"torch.py": "raise SystemExit('torch was imported')"})
    return site


def overlay(site, *arguments):
    command = [sys.executable, "-m", "vllm_overlay", *arguments]
    return subprocess.run(
        command, cwd=site, env={"PATH": ""}, capture_output=True, text=True
    )


def test_the_wheel_patches_real_vllm_with_no_git_and_no_torch(site):
    for command, code in ("revert", 0), ("status", 1), ("apply", 0), ("status", 0):
        result = overlay(site, command)
        assert (result.returncode, str(site) in result.stdout) == (code, True), (
            result.stderr
        )
    assert read_files(site / "vllm_overlay/patches") == read_files(ROOT / "patches")
    assert not (site / "tests").exists()  # The fixes' tests are for a checkout.


def test_an_install_that_the_first_release_patched_upgrades_and_reverts(site, tmp_path):
    command = ["git", "-C", ROOT, "archive", FIRST_RELEASE, "vllm_overlay", "patches"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip("needs this repository's git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(released := tmp_path / "released", filter="data")

    installed, target = find_target(None, ""), tmp_path / "site"
    names = {*SERIES.changes, *read_series(released / "patches").changes}
    names |= {"vllm/__init__.py", "vllm/_version.py"}
    write_files(target, {name: installed.read(name).decode() for name in names})
    patched = sources(target)
    assert cli("revert", "--target", target) == 0
    stock = read_files(target)

    for commands in ["apply", "status", "revert"], ["revert"]:
        assert overlay(released, "apply", "--target", target).returncode == 0
        assert sources(target) not in (stock, patched)
        assert overlay(site, "status", "--target", target).stdout.startswith("outdated")
        for command in commands:
            assert overlay(site, command, "--target", target).returncode == 0
            assert sources(target) == (stock if command == "revert" else patched)
        assert read_files(target) == stock


@pytest.mark.parametrize("command", ["export checkout", "rebase 9.9 --from absent"])
def test_the_wheels_own_patches_are_never_written_to(site, command):
    result = overlay(site, *command.split())
    assert result.returncode == 2
    assert "is part of the installed package" in result.stderr


def test_the_version_names_the_package_and_its_vllm(site):
    ours = next(importlib.metadata.distributions(path=[str(site)])).version
    expected = f"vllm-overlay {ours}, for vLLM {SERIES.pin.version}\n"
    assert overlay(site, "--version").stdout == expected
