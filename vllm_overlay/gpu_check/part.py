"""Runs one part. A check that fails does not keep the others from running."""

import contextlib
import dataclasses
import importlib.util
import shutil
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_overlay.bench.comparison import FULL_SCALE, Comparison, Scale, new_results
from vllm_overlay.bench.deployments import DEPLOYMENTS
from vllm_overlay.bench.flags import PROBE, SHARED_GPU
from vllm_overlay.bench.logs import blaming
from vllm_overlay.bench.server import Launcher, Server, Setup, wait_until_ready
from vllm_overlay.bench.shipped import stock_environment
from vllm_overlay.bench.waiting import Deadline
from vllm_overlay.bench.workloads import Workload
from vllm_overlay.errors import OverlayError
from vllm_overlay.gpu_check import beside
from vllm_overlay.gpu_check.parts import BESIDE_LIMIT_MINUTES, PART_LIMIT_MINUTES, PARTS
from vllm_overlay.gpu_check.results import MEASURED, PASSED, Results
from vllm_overlay.verify import scored
from vllm_overlay.verify.verdict import Subject

_WORK = Path("build/gpu-check")  # A model's path keys vLLM's compile cache.
_ANSWER_MINUTES = 1.5
_BLOCK_SIZE = 64  # vLLM's default
_REHEARSAL = Scale(min_rows=4, max_tokens=12)
_UNFINISHED = "did not finish"


class PartRun:
    def __init__(
        self, name: str, results: Results, end: float, minute: float, is_rehearsal: bool
    ) -> None:
        """`minute` is in seconds: a rehearsal has longer ones."""
        self._name, self._part, self._results = name, PARTS[name], results
        self._is_rehearsal, now = is_rehearsal, time.monotonic()
        end = min(end, now + PART_LIMIT_MINUTES * minute)
        self._finish_by = min(end, now + self._part.minutes * minute)
        self._deadline = Deadline(end - now, _ANSWER_MINUTES * minute, end)
        beside_end = min(end, now + BESIDE_LIMIT_MINUTES * minute)
        self._besides_deadline = dataclasses.replace(self._deadline, end=beside_end)
        self._models = _WORK.resolve() / ("tiny-models" if is_rehearsal else "models")
        self._logs = _WORK / name
        self._beside: beside.Command | None = None  # until it has been waited for
        self._checks: dict[str, str] = {}
        self._deployment = DEPLOYMENTS[self._part.deployments[0]]
        self.key = name if self._part.times_start_up else self._part.deployments[0]

    def run(self, out: Path) -> None:
        shutil.rmtree(self._logs, ignore_errors=True)
        self._logs.mkdir(parents=True)
        model, flags = self._deployment.write(self._models, self._is_rehearsal)
        if not importlib.util.find_spec("flashinfer"):  # vLLM assumes that it is there.
            flags.append("--gdn-prefill-backend=triton")
        launcher = Launcher(model, self._logs, self._deadline)
        measure = self._time_start_up if self._part.times_start_up else self._compare
        name = "start-up" if self._part.times_start_up else "benchmark"
        expected = self._part.beside, name, self._part.is_scored and "scores"
        self._checks |= {check: _UNFINISHED for check in expected if check}
        self._record(new_results(model, flags), {})
        with contextlib.ExitStack() as stack:
            # The logs become one file, since a borrowed machine may return only a few.
            archive = str(out / f"{self._name}-logs")
            stack.callback(shutil.make_archive, archive, "zip", self._logs)
            if check := self._part.beside:
                where = self._models, self._logs, self._besides_deadline
                starting = beside.start(check, *where, self._is_rehearsal)
                self._beside = stack.enter_context(starting)
            self._attempt(name, lambda: measure(launcher, flags), MEASURED)
            self._finish_beside()

    def _compare(self, launcher: Launcher, flags: list[str]) -> None:
        roles = {
            _shrunk(workload) if self._is_rehearsal else workload: role
            for name in self._part.deployments
            for workload, role in DEPLOYMENTS[name].roles().items()
        }
        if size := self._part.cache_size:
            flags = [*flags, *SHARED_GPU]
            flags += [f"--kv-cache-memory-bytes={size}"] * (not self._is_rehearsal)
        else:
            flags = [*flags, *share_of_gpu([*roles], self._deployment.has_drafts)]
        flags += ["--max-num-batched-tokens=256"] * self._is_rehearsal
        repeats, scale = (1, _REHEARSAL) if self._is_rehearsal else (None, FULL_SCALE)
        comparison = Comparison(
            launcher, flags, [*roles], repeats, self._results.save, scale, rust="1"
        )
        setups = comparison.setups[:3]  # `overlay-rust` would not fit beside them.
        self._record(comparison.results, roles)
        with launcher.launch(*setups) as servers:
            wait_until_ready(*servers)
            self._finish_beside()  # Nothing else may run while one is timed.
            running = {setup.name: s for setup, s in zip(setups, servers)}
            subject = Subject(launcher.model, setups[-1], servers[-1].log)

            def score() -> None:
                if self._part.is_scored:
                    self._attempt("scores", lambda: _score(running, subject))

            comparison.measure(running, self._finish_by, before_profiling=score)

    def _time_start_up(self, launcher: Launcher, flags: list[str]) -> None:
        """At default flags a server takes the whole GPU, so each must start alone."""
        flags = [*flags, PROBE]
        # A block for each of 1,024 requests, so that vLLM warms up as it would alone.
        shared = [*SHARED_GPU, "--kv-cache-memory-bytes=10G"]
        if self._is_rehearsal:
            flags += ["--max-num-seqs=4", "--max-num-batched-tokens=256"]
            shared = SHARED_GPU
        # The overlay goes first, and so pays for whatever is still cold.
        setups = [
            Setup("overlay", flags, {"VLLM_OVERLAY": "strict"}),
            Setup("stock", flags, stock_environment()),
        ]
        # These fill the compile cache, whose key leaves out the size of the KV cache.
        cold = [
            setup._replace(name=f"cold-{setup.name}").with_flags(*shared)
            for setup in setups
        ]
        with launcher.launch(*cold) as servers:
            wait_until_ready(*servers)
        self._finish_beside()
        saved = self._results.suite["deployments"][self.key]["servers"]
        for setup in setups:
            with launcher.serve(setup) as server, blaming(server.log):
                saved[setup.name] = {"workloads": {}, **server.start_up_figures()}
                self._results.save()

    def _record(self, results: dict[str, Any], roles: dict[Workload, str]) -> None:
        results["roles"] = {str(workload): role for workload, role in roles.items()}
        results["checks"] = self._checks
        if self._is_rehearsal and results["device"] != "host":
            results["device"] += ", in a rehearsal"
        self._results.add(self.key, results)

    def _finish_beside(self) -> None:
        command, self._beside = self._beside, None
        if command:
            self._attempt(command.log.stem, command.finish)

    def _attempt(
        self, check: str, action: Callable[[], None], verdict: str = PASSED
    ) -> None:
        try:
            action()
            self._checks[check] = verdict
        except Exception as error:  # Even a bug here must not waste the GPU's time.
            is_expected = isinstance(error, OverlayError)
            print(f"{check} FAILED:", error if is_expected else traceback.format_exc())
            self._checks[check] = "FAILED: " + str(error).partition("\n")[0][:300]
        self._results.save()


def share_of_gpu(workloads: list[Workload], has_drafts: bool) -> list[str]:
    """Flags for a KV cache that just holds each workload, so that three servers fit."""
    # A burst with drafts leaves each request a free block.
    needed = max(each.count_blocks(_BLOCK_SIZE, int(has_drafts)) for each in workloads)
    blocks = needed + 16  # vLLM keeps one, and a finished request frees its own late.
    return [*SHARED_GPU, f"--num-gpu-blocks-override={blocks}", "--max-model-len=-1"]


def _score(running: dict[str, Server], subject: Subject) -> None:
    print("The second pass of `verify`, on the servers that were timed:")
    if not scored.judge(scored.collect(running["overlay"]), running["stock"], subject):
        raise OverlayError("The overlay's output does not hold up to stock's scores.")


def _shrunk(workload: Workload) -> Workload:
    """1, 64 and 256 requests become 1, 2 and 3."""
    return workload._replace(concurrency=round(workload.concurrency**0.2))
