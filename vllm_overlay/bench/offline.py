"""Runs `LLM.generate` in a process of its own, with a server's flags."""

import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from vllm_overlay.bench.client import Sample
from vllm_overlay.bench.logs import ServerError
from vllm_overlay.bench.server import Launcher, Setup, stop_with_children
from vllm_overlay.bench.waiting import Deadline, progress
from vllm_overlay.bench.workloads import Body

_PROCESSES = multiprocessing.get_context("spawn")
_llm: Any = None  # in that process


@dataclass(frozen=True)
class Offline:
    pool: ProcessPoolExecutor
    process: psutil.Process
    log: Path
    deadline: Deadline

    def generate(self, bodies: list[Body]) -> Sample:
        return self.call(self.deadline.for_answer(), _generate, bodies)

    def call_worker(self, method: str, *args: str) -> Any:
        return self.call(self.deadline.for_answer(), _call_worker, method, args)

    def call(self, seconds: float, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return self.pool.submit(function, *args).result(seconds)
        except Exception as error:  # vLLM may raise anything.
            raise ServerError(f"{self.log.stem} failed: {error!r}", self.log) from error


@contextlib.contextmanager
def load(launcher: Launcher, setup: Setup) -> Iterator[Offline]:
    log = launcher.logs / f"{setup.name}-LLM.log"
    log.write_text("")
    progress(f"{setup.name}: loading LLM(), with its log in {log}")
    seconds, flags = launcher.deadline.for_start(), ["--model", launcher.model]
    with ProcessPoolExecutor(1, _PROCESSES) as pool:
        process = psutil.Process(pool.submit(os.getpid).result(seconds))
        try:
            offline = Offline(pool, process, log, launcher.deadline)
            offline.call(seconds, _start, flags + setup.flags, setup.env, log)
            yield offline
        finally:
            stop_with_children(process)


def _start(flags: list[str], env: Mapping[str, str], log: Path) -> None:
    global _llm
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    from vllm import LLM

    _llm = LLM.from_engine_args(engine_args(flags))


def engine_args(serve_flags: list[str]) -> Any:
    from vllm import EngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(serve_flags)
    args.disable_log_stats = True  # as `LLM` has it
    return EngineArgs.from_cli_args(args)


def _call_worker(method: str, args: tuple[str, ...]) -> Any:
    return _llm.collective_rpc(method, args=args)[0]


def _generate(bodies: list[Body]) -> Sample:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    prompts = [{"prompt_token_ids": body.pop("prompt")} for body in bodies]
    for body in bodies:
        if wanted := body.get("structured_outputs"):
            body["structured_outputs"] = StructuredOutputsParams(**wanted)
    params = [SamplingParams(**body) for body in bodies]
    start = time.monotonic()
    outputs = _llm.generate(prompts, params, use_tqdm=False)
    seconds = time.monotonic() - start
    tokens = sum(len(choice.token_ids) for o in outputs for choice in o.outputs)
    return Sample(tokens, seconds, 1000 * seconds, 0, 0, 0)
