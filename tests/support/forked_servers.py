"""Forks the benchmark's servers from a process that has imported vLLM already.

They are the same `vllm serve`, without the imports that are most of a tiny one's cost.
"""

import gc
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import psutil
import pytest

from tests.conftest import HAS_GPU
from vllm_overlay.bench import server

_PRELOADED = [
    "vllm.entrypoints.llm",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.v1.engine.core",
    "vllm_overlay.host.worker",
    "vllm.v1.worker.gpu.model_runner",
]


@pytest.fixture(scope="module")
def forked_servers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        # The interpreter runs a program for every possible bad word.
        patch.setenv("VLLM_MAX_NUM_BAD_WORDS", "6")
        if not HAS_GPU:  # There, some modules read the environment as they load.
            patch.setenv("VLLM_WORKER_MULTIPROC_METHOD", "fork")
            forking = multiprocessing.get_context("forkserver")
            forking.set_forkserver_preload(_PRELOADED)
            patch.setattr(server, "run_module", _fork_module)
            for module in "client", "offline":
                patch.setattr(f"vllm_overlay.bench.{module}._PROCESSES", forking)
        yield


def _fork_module(module, args, env, log):
    log.write_text("")
    process = multiprocessing.get_context("forkserver").Process(
        target=_run_module, args=(module, args, {**os.environ, **env}, log)
    )
    process.start()
    return psutil.Process(process.pid)


def _run_module(module, args, env, log):
    os.environ.update(env)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    gc.collect = lambda *_: 0  # Collections are a third of a tiny start-up.
    sys.argv = [module, *args]
    runpy.run_module(module, run_name="__main__")
