"""A real vLLM engine in a process of its own, driven one engine step at a time."""

import copy
import gc
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from unittest.mock import patch

import pytest

from tests.conftest import HAS_GPU
from tests.support.prediction import held_to_the_check

MAX_MODEL_LEN = 128
BLOCK_SIZE = 16
DEFAULTS = dict(
    max_model_len=MAX_MODEL_LEN,
    max_num_seqs=8,
    max_num_batched_tokens=48,
    block_size=BLOCK_SIZE,
    kv_cache_memory_bytes=8 << 20,
    gpu_memory_utilization=0.05,
    disable_log_stats=False,
)

# Importing vLLM takes longer than starting a tiny engine, so it is done once.
_forking = multiprocessing.get_context("forkserver")
_forking.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.engine.core"]
    + ["vllm_overlay.host.worker", "vllm.v1.worker.gpu.model_runner"] * (not HAS_GPU)
)
_llm = None


@dataclass
class Job:
    prompt: list | dict
    params: dict
    arrives: int = 0  # at this engine step
    abort_after: int | None = None  # tokens
    lora: object = None


@dataclass
class Completion:
    token_ids: list = field(default_factory=list)
    text: str = ""
    finish: tuple = (None, None)  # finish reason and stop reason
    logprobs: list = field(default_factory=list)
    chunks: list = field(default_factory=list)  # tokens in each
    total_logprob: float | None = None
    draft_metrics: object = None


@dataclass
class Run:
    completions: dict  # (job index, choice index) -> Completion
    prompt_logprobs: dict
    counts: Counter  # growth of each Prometheus counter
    leaked_blocks: int

    @property
    def stock_reasons(self):
        return {name[6:] for name in self.counts if name.startswith("stock:")}

    @property
    def draft_counts(self):
        return {name: n for name, n in self.counts.items() if name.startswith("spec:")}

    @property
    def acceptance(self):
        return self.counts["spec:accepted_tokens"] / self.counts["spec:draft_tokens"]


class Engine:
    def __init__(
        self,
        model,
        overlay="strict",
        steps="auto",
        env=(),
        before=None,
        is_spawned=False,
        **options,
    ):
        """`is_spawned` is for an `env` that must be there when the process starts."""
        env = {"VLLM_OVERLAY": overlay, "VLLM_OVERLAY_STEPS": str(steps), **dict(env)}
        context = multiprocessing.get_context("spawn") if is_spawned else _forking
        self._pool = ProcessPoolExecutor(1, context)
        with patch.dict(os.environ, env if is_spawned else {}):
            started = self._pool.submit(_start, model, env, before, DEFAULTS | options)
        try:
            started.result()
        except BaseException:
            self._pool.shutdown()
            raise

    def call(self, function, *args):
        """Run `function(llm, *args)` in the engine's process."""
        return self._pool.submit(_call, function, args).result()

    def run(self, jobs):
        return self.call(run_jobs, jobs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.call(_stop)
        self._pool.shutdown()


def _start(model, env, before, options):
    global _llm
    # The interpreter runs a program for every possible bad word.
    os.environ.update(
        env, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_MAX_NUM_BAD_WORDS="6"
    )
    # A spawned process gets its parent's path, whatever the variable says.
    sys.path += filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    from vllm import LLM
    from vllm.platforms import current_platform

    # There the default backend has no ragged graphs.
    if current_platform.is_cuda() and current_platform.is_device_capability_family(100):
        options = {"attention_config": {"backend": "TRITON_ATTN"}} | options
    if not current_platform.is_cuda():
        gc.collect = lambda *_: 0  # Collections are a third of a tiny start-up.
    if before:
        before()
    with held_to_the_check(may_fail_self_check=before is not None):
        _llm = LLM(model, **options)


def _call(function, args):
    return function(_llm, *args)


def _stop(llm):
    llm.llm_engine.engine_core.shutdown()


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def runner_of(llm):
    return core_of(llm).model_executor.driver_worker.model_runner


def read_counts():
    from prometheus_client import REGISTRY

    return count_samples(REGISTRY.collect())


def read_gauge(llm):
    from prometheus_client import REGISTRY

    samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
    return {
        s.labels["reason"]: s.value for s in samples if s.name.endswith("bursts_on")
    }


def count_samples(metrics):
    names = {
        "vllm_overlay_turns_total": "turns",
        "vllm:num_preemptions_total": "preemptions",
        "vllm:generation_tokens_total": "tokens",
        "vllm:prefix_cache_hits_total": "cache_hits",
        "vllm:external_prefix_cache_hits_total": "external_hits",
    }
    counts = Counter()
    for metric in metrics:
        for name, labels, value, *_ in metric.samples:
            if name == "vllm_overlay_steps_total":
                counts[f"{labels['path']}:{labels['reason']}".rstrip(":")] += value
            elif name == "vllm_overlay_microbatch_steps_total":
                counts[f"ubatch:{labels['outcome']}"] += value
            elif name.startswith("vllm:spec_decode") and name.endswith("_total"):
                counts["spec:" + name[21:-6] + labels.get("position", "")] += value
            elif name in names:
                counts[names[name]] += value
    return counts


def run_jobs(llm, jobs, after_step=None):
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, core, before = llm.llm_engine, core_of(llm), read_counts()
    completions, prompt_logprobs = {}, {}
    last_arrival = max(job.arrives for job in jobs)
    for step in range(10_000):
        for index, job in enumerate(jobs):
            if job.arrives == step:
                params = SamplingParams(
                    **copy.deepcopy(job.params), output_kind=RequestOutputKind.DELTA
                )
                is_ids = isinstance(job.prompt, list)
                prompt = {"prompt_token_ids": job.prompt} if is_ids else job.prompt
                engine.add_request(str(index), prompt, params, lora_request=job.lora)
                _wait_for_grammars(core)
        if (
            not (core.scheduler.has_requests() or core.batch_queue)
            and step >= last_arrival
        ):
            break
        for output in engine.step():
            index = int(output.request_id)
            if output.prompt_logprobs:
                prompt_logprobs[index] = _plain(output.prompt_logprobs[1:])
            for delta in output.outputs:
                completion = completions.setdefault((index, delta.index), Completion())
                _extend(completion, delta)
                limit = jobs[index].abort_after
                if limit is not None and len(completion.token_ids) >= limit:
                    engine.abort_request([str(index)])
        if after_step:
            after_step(llm, step)
    else:
        raise AssertionError("the engine hangs")

    pool = core.scheduler.kv_cache_manager.block_pool
    leaked = pool.num_gpu_blocks - 1 - pool.get_num_free_blocks()
    return Run(completions, prompt_logprobs, read_counts() - before, leaked)


def _wait_for_grammars(core):
    """Otherwise the steps would run out while one compiles."""
    for request in core.scheduler.requests.values():
        while (wanted := request.structured_output_request) and not wanted.grammar:
            time.sleep(0.001)


def count_launches(llm, jobs):
    llm.collective_rpc("start_meter", args=("count",))
    run_jobs(llm, jobs)
    return llm.collective_rpc("stop_meter")[0]


def _extend(completion, delta):
    completion.token_ids += delta.token_ids
    completion.text += delta.text
    completion.finish = delta.finish_reason, delta.stop_reason
    completion.logprobs += _plain(delta.logprobs or [])
    completion.chunks.append(len(delta.token_ids))
    completion.total_logprob = delta.cumulative_logprob
    completion.draft_metrics = delta.spec_decode_metrics


def _plain(logprobs):
    return [
        sorted(entry.logprob for entry in position.values()) for position in logprobs
    ]


def assert_same(jobs, run, expected):
    """`run` is what stock gave, and the fast path had a part in it."""
    assert run.counts["graph"] > 0
    assert_same_output(jobs, run, expected)


def assert_same_output(jobs, run, expected):
    assert run.leaked_blocks == 0
    assert run.completions.keys() == expected.completions.keys()
    for key, found in run.completions.items():
        job, wanted = jobs[key[0]], expected.completions[key]
        if job.abort_after is not None:
            assert (
                found.token_ids[: job.abort_after]
                == wanted.token_ids[: job.abort_after]
            ), job
            continue
        assert found.token_ids == wanted.token_ids, job
        assert (found.text, found.finish) == (wanted.text, wanted.finish), job
        assert found.logprobs == _approx(wanted.logprobs), job
    assert run.prompt_logprobs == {
        k: _approx(v) for k, v in expected.prompt_logprobs.items()
    }
    delivered = sum(
        len(completion.token_ids) for completion in run.completions.values()
    )
    assert run.counts["tokens"] == delivered


def _approx(logprobs):
    return [pytest.approx(position, abs=2e-3) for position in logprobs]
