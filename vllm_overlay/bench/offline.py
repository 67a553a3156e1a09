"""Runs `LLM.generate` in a process of its own, with a server's flags."""

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import psutil

from vllm_overlay.bench.client import Sample
from vllm_overlay.bench.server import failure, stop
from vllm_overlay.bench.workloads import Body

_llm: Any = None  # in that process


@dataclass(frozen=True)
class Offline:
    pool: ProcessPoolExecutor
    process: psutil.Process

    def generate(self, bodies: list[Body]) -> Sample:
        return self.pool.submit(_generate, bodies).result()

    def call_worker(self, method: str, *args: str) -> Any:
        return self.pool.submit(_call_worker, method, args).result()


@contextlib.contextmanager
def load(model: str, flags: Sequence[str], env: Mapping[str, str]) -> Iterator[Offline]:
    with (
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log") as log,
    ):
        process = psutil.Process(pool.submit(os.getpid).result())
        try:
            started = pool.submit(_start, ["--model", model, *flags], env, log.name)
            if error := started.exception():
                raise failure(f"LLM() did not start: {error!r}", log.name)
            yield Offline(pool, process)
        finally:
            stop(process)


def _start(flags: list[str], env: Mapping[str, str], log: str) -> None:
    global _llm
    os.environ.update(env)
    with open(log, "a") as file:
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
