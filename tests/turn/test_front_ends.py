"""Finding and timing the processes that take an engine's outputs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.rust import needs_rust
from vllm_overlay.bench.offline import load
from vllm_overlay.bench.server import Launcher, Setup
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.scheduler.front_ends import FrontEnds, find_front_ends

FAMILY = """
import json, multiprocessing, sys, time
from setproctitle import setproctitle
from vllm_overlay.scheduler.front_ends import FrontEnds, find_front_ends

def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass

def sibling(title):
    setproctitle(title)
    for seconds in 0, 0, 0.05:
        burn(seconds)
        barrier.wait()
    barrier.wait()

def engine():
    front_ends = FrontEnds()
    barrier.wait()
    front_ends.meet(0)
    barrier.wait()
    barrier.wait()
    found = [find_front_ends(), front_ends.take_seconds()]
    barrier.wait()
    ended.wait()
    print(json.dumps([*found, front_ends.take_seconds()]))

multiprocessing.set_start_method("fork")
barrier, ended = multiprocessing.Barrier(3), multiprocessing.Event()
titles = "VLLM::APIServer_0", "VLLM::EngineCore_DP1"
siblings = [multiprocessing.Process(target=sibling, args=[t]) for t in titles]
for process in *siblings, multiprocessing.Process(target=engine, name="EngineCore"):
    process.start()
for process in siblings:
    process.join()
print(json.dumps([multiprocessing.current_process().pid, siblings[0].pid]), flush=True)
ended.set()
"""


def test_an_api_servers_time_is_read_and_its_end_is_survived():
    output = subprocess.check_output([sys.executable, "-c", FAMILY], timeout=60)
    expected, (found, seconds, after_its_end) = map(json.loads, output.splitlines())
    assert found == expected
    assert seconds >= 0.04
    assert after_its_end >= 0


def test_an_engine_in_its_callers_process_has_no_front_end():
    front_ends = FrontEnds()
    front_ends.meet(0)
    assert (find_front_ends(), front_ends.take_seconds()) == ([], 0)


class Finder:
    def front_ends(self):
        return find_front_ends()


@pytest.mark.extended
@pytest.mark.parametrize(
    ("way", "flags", "rust", "others"),
    [
        (Launcher.serve, [], "0", []),
        (Launcher.serve, ["--api-server-count=2"], "0", ["APIServer"] * 2),
        pytest.param(Launcher.serve, [], "1", ["vllm-rs"], marks=needs_rust),
        (load, [], "0", []),
    ],
)
def test_each_of_vllms_front_ends_is_found(models, tmp_path, way, flags, rust, others):
    env = {
        "VLLM_OVERLAY": "1",  # It needs no graphs.
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_USE_RUST_FRONTEND": rust,
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "PYTHONPATH": os.fspath(Path(__file__).parents[2]),
    }
    flags = [
        *flags,
        *["--enforce-eager", "--max-model-len=64", "--max-num-seqs=2"],
        "--worker-extension-cls=tests.turn.test_front_ends.Finder",
    ]
    launcher = Launcher(str(models("dense")), tmp_path, Deadline())
    with way(launcher, Setup("server", flags, env)) as vllm:
        parent, *found = map(psutil.Process, vllm.call_worker("front_ends"))
        assert parent == vllm.process
        assert len(found) == len(others)
        assert all(name in process.name() for name, process in zip(others, found))
