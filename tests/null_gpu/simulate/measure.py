"""Starts servers on the simulated device, and measures one workload on one of them."""

import itertools
import statistics
from collections import Counter
from typing import NamedTuple

from tests.null_gpu.build import CACHE
from vllm_overlay.bench.deployments import DEPLOYMENTS
from vllm_overlay.bench.server import Setup
from vllm_overlay.bench.workloads import arrival_times

SERVERS = {"overlay": "strict", "stock": "0"}  # with their `VLLM_OVERLAY`
FRONT_ENDS = {"python": "0", "rust": "1"}  # with their `VLLM_USE_RUST_FRONTEND`
_FLAGS = [
    "--load-format=dummy",
    "--max-num-seqs=256",
    "--disable-uvicorn-access-log",
    "--enable-auto-tool-choice",
    "--tool-call-parser=hermes",
    "--worker-extension-cls=tests.null_gpu.simulate.device.SimulatedDevice",
]
_WARM_UP_TOKENS = 32
# One request is too brief a run, and a median at a rate needs several.
_MIN_REQUESTS, _MIN_ARRIVALS = 2, 8


class Figures(NamedTuple):
    tokens_per_s: float
    requests_per_s: float
    busy: float  # from the first request sent to the last chunk received
    busy_between_steps: float  # from the first step to the last
    front_end_us: float  # of CPU time, for each token
    gap_p99_ms: float
    first_token_ms: float
    step_ms: float  # the device's, on average
    steps_per_turn: float
    graphed: float  # the share of steps


def write_deployment(name):
    """The model's path, and the flags to serve it with."""
    model, flags = DEPLOYMENTS[name].write(CACHE / "models")
    return model, [f for f in flags if not f.startswith("--load-format")] + _FLAGS


def setup_of(deployment, front_end, server, flags):
    env = {
        "VLLM_OVERLAY": SERVERS[server],
        "VLLM_USE_RUST_FRONTEND": FRONT_ENDS[front_end],
        "VLLM_SERVER_DEV_MODE": "1",
    }
    return Setup(f"{deployment}-{front_end}-{server}", flags, env)


class Row:
    """One workload on one running server, which it warms up."""

    def __init__(self, client, vllm, deployment, workload):
        self._client, self._vllm, self._workload = client, vllm, workload
        self._seeds = itertools.count()  # Each has its own prompts.
        vllm.call_worker("simulate", deployment, workload.name)
        bodies = workload.requests(next(self._seeds), _WARM_UP_TOKENS)
        self._run(bodies[: workload.concurrency])

    def saturated(self, repeats):
        """With as many requests in flight as the workload has. Each is a median."""
        runs = [self._run(self._requests(_MIN_REQUESTS)) for _ in range(repeats)]
        return Figures(*map(statistics.median, zip(*runs)))

    def at_rate(self, rate):
        """Every server gets the same requests, at the same times."""
        self._seeds = itertools.count(-1, -1)
        bodies = self._requests(_MIN_ARRIVALS)
        return self._run(bodies, arrival_times(len(bodies), rate, seed=0))

    def _requests(self, at_least):
        bodies = []
        while len(bodies) < at_least:
            bodies += self._workload.requests(next(self._seeds))
        return bodies

    def _run(self, bodies, arrivals=None):
        vllm, before = self._vllm, self._read()
        sample = self._client.measure(
            vllm.url, vllm.deadline, bodies, self._workload.concurrency, arrivals
        )
        spent = self._read() - before
        return Figures(
            sample.tokens / sample.seconds,
            len(bodies) / sample.seconds,
            spent["busy"] / sample.seconds,
            spent["busy"] / (spent["busy"] + spent["starved"]),
            1e6 * spent["front_end"] / sample.tokens,
            sample.gap_p99_ms,
            sample.first_token_ms,
            1e3 * spent["busy"] / spent["steps"],
            spent["steps"] / spent["turns"],
            spent["graphed"] / spent["steps"],
        )

    def _read(self):
        vllm = self._vllm
        readings = Counter(vllm.call_worker("read_simulation"))
        for process in vllm.process, *vllm.process.children():
            if "Engine" not in process.name():
                readings["front_end"] += sum(process.cpu_times()[:2])
        return readings
