"""Servers side by side: the order of measurements, and what a failure says."""

import contextlib
import re
import time

import pytest

from vllm_overlay.bench.comparison import Comparison, Scale
from vllm_overlay.bench.logs import ServerError, excerpt
from vllm_overlay.bench.server import Launcher, has_ended, wait_until_ready
from vllm_overlay.bench.waiting import Deadline, poll
from vllm_overlay.bench.workloads import parse_workloads
from vllm_overlay.verify.cases import make_cases
from vllm_overlay.verify.verdict import ask

FLAGS = [
    "--max-model-len=128",
    "--max-num-batched-tokens=64",
    "--kv-cache-memory-bytes=8M",
    "--gpu-memory-utilization=0.05",
]
EXTENSION = "--worker-extension-cls=tests.bench.extensions."


@pytest.fixture(scope="module")
def launcher(models, tmp_path_factory, forked_servers):
    return Launcher(models("dense"), tmp_path_factory.mktemp("logs"), Deadline())


def compare(launcher):
    """It times and profiles, as on a GPU."""
    workloads = parse_workloads("greedy:2,odd:2")
    comparison = Comparison(launcher, FLAGS, workloads, 2, lambda: None, Scale(2, 6))
    comparison.on_host = False
    return comparison


def setup_with(launcher, extension):
    return compare(launcher).setups[0].with_flags(EXTENSION + extension)


@pytest.fixture(scope="module")
def running(launcher):
    setups = [s.with_flags(EXTENSION + "IdleProbe") for s in compare(launcher).setups]
    with launcher.launch(*setups) as servers:
        wait_until_ready(*servers)
        yield {setup.name: server for setup, server in zip(setups, servers)}
    assert all(has_ended(server.process) for server in servers)
    assert all(server.log.read_text() for server in servers)


@pytest.mark.release
def test_every_workload_is_timed_before_any_is_profiled(launcher, running, capsys):
    comparison = compare(launcher)
    comparison.measure(running)
    stages = re.findall(r", (run \d|profiling)", capsys.readouterr().err)
    count = 2 * len(running)
    assert stages == ["run 1"] * count + ["run 2"] * count + ["profiling"] * count
    rows = comparison.results["servers"]["overlay"]["workloads"]
    assert [*rows["greedy:2"]["steps"]] == ["graph"]
    assert rows["odd:2"]["steps"]["sampling_parameter"] > 0
    assert rows["greedy:2"]["gpu_seconds_per_token"] is None
    assert comparison.has_finished("overlay")


@pytest.mark.release
def test_repeats_are_dropped_when_time_is_short(launcher, running):
    comparison = compare(launcher)
    comparison.measure(running, finish_by=time.monotonic())
    for server in comparison.results["servers"].values():
        assert [len(row["runs"]) for row in server["workloads"].values()] == [1, 1]
    assert comparison.has_finished("overlay")


@contextlib.contextmanager
def frozen(processes):
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.mark.release
@pytest.mark.parametrize("part", ["front end", "engine"])
def test_a_server_that_never_answers_ends_with_its_log(
    launcher, running, monkeypatch, part
):
    server = running["stock"]
    monkeypatch.setattr(server, "deadline", Deadline(answer_seconds=0.5))
    with frozen(server.process.children() if part == "engine" else [server.process]):
        with pytest.raises(ServerError, match="stock did not answer in time") as timing:
            compare(launcher).measure({"stock": server})
        with pytest.raises(ServerError, match="no reply") as checking:
            ask(server, make_cases()[:1], "a test")
    for failure in timing, checking:
        assert "Application startup complete" in str(failure.value)


@pytest.mark.release
def test_a_server_that_is_never_ready_ends_with_its_log(launcher):
    launcher = launcher._replace(deadline=Deadline(start_seconds=0.5))
    setup = setup_with(launcher, "Hanging")._replace(name="hanging")
    with launcher.launch(setup) as [server]:
        assert any("hangs here" in server.log.read_text() for _ in poll(600, str))
        family = server.process.children(recursive=True)
        with pytest.raises(ServerError, match=r"(?s)hanging was not ready.*hangs here"):
            wait_until_ready(server)
    assert all(map(has_ended, [server.process, *family]))


@pytest.mark.release
def test_a_server_that_fails_to_start_shows_the_cause(launcher):
    setup = setup_with(launcher, "Failing")._replace(name="failing")
    message = r"(?s)failing did not start.*RuntimeError: The worker fails here"
    with pytest.raises(ServerError, match=message), launcher.serve(setup):
        pass


def test_an_excerpt_has_the_first_error_and_the_tail(tmp_path):
    lines = [f"line {number}" for number in range(200)]
    lines[60] = "(EngineCore pid=1) ERROR [core.py:1] ValueError: the cause"
    (log := tmp_path / "server.log").write_text("\n".join(lines))
    shown = [line.strip() for line in excerpt(log).splitlines()]
    assert {lines[59], lines[60], "...", lines[-1]} <= set(shown)
    assert lines[120] not in shown
