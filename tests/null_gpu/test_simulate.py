"""The simulation. Its clock's figures are checked here, but none of the wall's."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.null_gpu.simulate.fit import FITS, MEASURED
from vllm_overlay.bench.deployments import DEPLOYMENTS


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.null_gpu.simulate", *arguments]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_every_suite_row_has_a_measurement_and_a_fit():
    suite = {
        (name, str(workload))
        for name, deployment in DEPLOYMENTS.items()
        for workload, role in deployment.roles().items()
        if role == "suite"
    }
    assert suite == {(name, row) for name in FITS for row in MEASURED[name]}


def test_a_bad_workload_is_named_before_any_server_starts():
    result = simulate("--workloads=greedy")
    assert result.returncode == 2
    assert "'greedy' is not a workload" in result.stderr


@pytest.mark.extended
def test_drafts_and_grammars_run_at_the_measured_step_time(tmp_path):
    deployment = "qwen3-1.7b-eagle3"
    result = simulate(
        f"--deployments={deployment}",
        "--workloads=greedy:8,json:64",
        "--front-ends=python",
        f"--logs={tmp_path}",
    )
    assert result.returncode == 0, result.stderr[-4000:]
    lines = [line.split("|") for line in result.stdout.splitlines() if "|" in line]
    headings, _, *rows = ([cell.strip() for cell in line] for line in lines)
    rows = {row[2]: dict(zip(headings, row)) for row in rows}
    for name in "greedy:8", "json:64":
        assert rows[name]["graphed"] == "100% / 0%"
        stocks = float(rows[name]["step ms"].split("/")[1])
        assert stocks == pytest.approx(MEASURED[deployment][name].busy, rel=0.2)
