"""Installed outside the checkout, the package patches a vLLM of its own and serves."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.support.mixes import greedy
from vllm_overlay.bench.server import serve

ROOT = Path(__file__).parents[2]
SMALL = ["--max-model-len=64", "--max-num-seqs=1", "--kv-cache-memory-bytes=64M"]


def built_wheel(folder):
    from hatchling.builders.wheel import WheelBuilder

    [wheel] = WheelBuilder(str(ROOT)).build(
        directory=str(folder), versions=["standard"]
    )
    return wheel


@pytest.fixture(scope="module")
def served():
    """The files of each install that has served."""
    return []


@pytest.mark.release
@pytest.mark.parametrize(
    "source", [built_wheel, lambda folder: f"git+{ROOT.as_uri()}"], ids=["wheel", "git"]
)
def test_the_dockerfiles_commands_install_and_apply(
    models, stock, unpatched, served, tmp_path, monkeypatch, source
):
    venv = tmp_path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    [site] = venv.glob("lib/*/site-packages")
    shutil.copytree(unpatched / "vllm", site / "vllm", copy_function=os.symlink)
    (site / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )  # torch and the rest

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{venv / 'bin'}:{os.environ['PATH']}")
    [command] = [
        x for x in (ROOT / "Dockerfile").read_text().splitlines() if "RUN" in x
    ]
    ours = [
        "--python",
        venv / "bin/python",
        "--no-deps",
        "--no-build-isolation",
        source(tmp_path),
    ]
    command = command.replace("--system /opt/vllm-overlay", shlex.join(map(str, ours)))
    applied = subprocess.check_output(
        command.removeprefix("RUN "), shell=True, text=True
    )
    assert applied.startswith("Applied")
    assert str(site) in applied

    assert (site / "vllm_overlay/patches/series").exists()

    # From a clean clone both sources install the same files, so one server is enough.
    files = (
        x for x in site.glob("vllm_overlay/**/*") if x.is_file() and x.suffix != ".pyc"
    )
    installed = {path.relative_to(site): path.read_bytes() for path in files}
    if installed in served:
        return
    monkeypatch.setattr(sys, "executable", str(venv / "bin/python"))
    job = greedy([5, 6], 9)
    flags = [*SMALL, "--gpu-memory-utilization=0.1"]
    with serve(models("dense"), flags, {}) as server:
        body = job.params | {"prompt": job.prompt}
        reply = json.loads(server.request("/v1/completions", body))
        assert "vllm-overlay is on" in server.log.read_text()
    assert reply["choices"][0]["text"] == stock.run([job]).completions[0, 0].text
    served.append(installed)
