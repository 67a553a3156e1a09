import json
import subprocess
import time
import zipfile
from pathlib import Path

import pytest

from tests.bench.test_suite import made_up_suite
from tests.conftest import HAS_GPU
from vllm_overlay.bench.deployments import DEPLOYMENTS
from vllm_overlay.bench.server import has_ended, run_module
from vllm_overlay.bench.waiting import Deadline, poll
from vllm_overlay.bench.workloads import parse_workloads
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu_check.__main__ import main
from vllm_overlay.gpu_check.beside import Command
from vllm_overlay.gpu_check.part import share_of_gpu
from vllm_overlay.gpu_check.parts import DEFAULT_PARTS, PARTS, TOTAL_MINUTES
from vllm_overlay.gpu_check.results import Results

ROOT = Path(__file__).parents[2]
on_host = pytest.mark.skipif(HAS_GPU, reason="scripts/gpu-check.sh runs the real thing")


def test_the_script_lists_the_parts():
    listed = subprocess.check_output([ROOT / "scripts/gpu-check.sh", "list"], text=True)
    assert listed.splitlines() == [*PARTS]


def test_the_parts_cover_the_suite_within_the_time():
    parts = [part for part in PARTS.values() if not part.times_start_up]
    assert sorted(name for p in parts for name in p.deployments) == sorted(DEPLOYMENTS)
    assert sum(PARTS[name].minutes for name in DEFAULT_PARTS) <= TOTAL_MINUTES


@pytest.mark.parametrize("name", ["greedy:256", "chat:32", "agent:32", "json:256"])
def test_a_shared_gpus_cache_holds_every_request_in_flight(name):
    [workload] = parse_workloads(name)
    flags = dict(flag.split("=") for flag in share_of_gpu([workload], False))
    blocks = {  # Equal prefixes share a block, and no two requests share a reply.
        tuple(body["prompt"][:end]) if end <= len(body["prompt"]) else (row, end)
        for row, body in enumerate(workload.requests(0)[: workload.concurrency])
        for end in range(64, len(body["prompt"]) + body["max_tokens"] + 64, 64)
    }
    assert len(blocks) < int(flags["--num-gpu-blocks-override"]) < 2 * len(blocks)


def test_results_of_separate_commands_add_up(tmp_path, capsys, monkeypatch):
    deployments = made_up_suite(4)["deployments"]
    for results in deployments.values():
        for server in results["servers"].values():
            del server["startup_seconds"], server["kv_blocks"]
    starts = {"stock": (50, 1000), "overlay": (60, 990)}
    deployments["defaults"] = deployments["latency"] | {
        "roles": {},
        "checks": {"cuda-tests": "FAILED: one"},
        "servers": {
            name: {"workloads": {}, "startup_seconds": seconds, "kv_blocks": blocks}
            for name, (seconds, blocks) in starts.items()
        },
    }
    for name, results in deployments.items():
        Results(tmp_path / name).add(name, results)
    files = map(str, tmp_path.glob("*/suite.json"))
    monkeypatch.setenv("OUT", str(tmp_path))
    assert main(["report", *files]) == 1
    output = " ".join(capsys.readouterr().out.split())
    assert "mean, over stock at least 2.5 3.000 met" in output
    assert "start-up, over stock at most 1.15 1.200 MISSED defaults" in output
    assert "KV capacity, over stock at least 0.98 0.990 met defaults" in output
    assert "defaults on <H100>, cuda-tests: FAILED: one" in output


def test_earlier_results_are_not_lost(tmp_path):
    for name, results in ("a", 1), ("b", 2), ("a", 3):
        Results(tmp_path).add(name, results)
    saved = [
        json.loads(p.read_text())["deployments"] for p in sorted(tmp_path.iterdir())
    ]
    assert saved == [{"a": 1, "b": 2}, {"a": 3, "b": 2}]


def test_a_check_that_hangs_is_stopped_with_its_output(tmp_path):
    (tmp_path / "hang.py").write_text("import time; print('so far'); time.sleep(3600)")
    log = tmp_path / "equality.log"
    process = run_module("hang", [], {"PYTHONPATH": str(tmp_path)}, log)
    assert any(log.read_text() for _ in poll(600, str))
    with pytest.raises(OverlayError, match=r"(?s)equality did not end in time.*so far"):
        Command(process, log, Deadline(end=time.monotonic())).finish()
    assert has_ended(process)


@pytest.mark.parametrize(
    ("words", "message"),
    [(["fast"], "not one of the parts: speed"), (["--minutes=0"], "at least 1")],
)
def test_bad_options_are_named(capsys, words, message):
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err


@on_host
@pytest.mark.release
@pytest.mark.usefixtures("forked_servers")
def test_the_first_part_runs_to_its_end(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OUT", "out")
    assert main(["speed"]) == 0
    output = capsys.readouterr().out
    assert "PASSED on the host platform" in output
    assert "The tolerance is" in output
    [results] = json.loads(Path("out/suite.json").read_text())["deployments"].values()
    assert results["checks"] == {
        "equality": "passed",
        "benchmark": "measured",
        "scores": "passed",
    }
    rows = results["servers"]["overlay"]["workloads"]
    assert len(rows) == 9
    assert all(row["steps"]["graph"] for row in rows.values())
    assert len([*Path("out").iterdir()]) == 3
    logs = zipfile.ZipFile("out/speed-logs.zip").namelist()
    assert {"stock.log", "overlay.log", "equality/exact-overlay.log"} <= set(logs)
