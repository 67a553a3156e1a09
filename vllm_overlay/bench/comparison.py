"""Sends the same requests to stock, tuned stock and the overlay."""

import contextlib
import functools
import importlib.metadata
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.error import HTTPError

from vllm_overlay.bench.client import Client
from vllm_overlay.bench.device import device_name
from vllm_overlay.bench.flags import (
    PROBE,
    check_flags,
    with_dotted_compilation_config,
    without_secrets,
)
from vllm_overlay.bench.logs import blaming
from vllm_overlay.bench.measure import Meter
from vllm_overlay.bench.offline import Offline, load
from vllm_overlay.bench.report import RUST_OVERLAY
from vllm_overlay.bench.server import Launcher, Server, Setup, find_rust_binary
from vllm_overlay.bench.shipped import stock_environment
from vllm_overlay.bench.waiting import progress
from vllm_overlay.bench.workloads import Workload
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings

FORMAT = 1  # of the saved results; see docs/benchmark.md
_DECODE_GRAPHS = "--compilation-config.max_decode_cudagraph_capture_requests"
_PROFILE_ROUNDS = 2  # Profiling is given the time of this many rounds.

_RUST = "VLLM_USE_RUST_FRONTEND"

Running = Mapping[str, Server | Offline]  # by name, with stock first


class Scale(NamedTuple):
    """How much is run. Only a rehearsal changes it."""

    min_rows: int = 256  # for --max-num-seqs
    max_tokens: int | None = None  # of a reply


FULL_SCALE = Scale()


def contenders(
    on_host: bool, max_rows: int = 256, rust: str = "auto", as_shipped: bool = True
) -> list[Setup]:
    """`rust` is how tuned stock asks for the Rust front end: "auto", or "1"."""
    flags = [
        f"--max-num-seqs={max_rows}",
        "--disable-uvicorn-access-log",
        PROBE,
        *[f"{_DECODE_GRAPHS}={max_rows}"] * on_host,
    ]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    off = stock_environment() if as_shipped and not on_host else {"VLLM_OVERLAY": "0"}
    stock = Setup("stock", flags, env | off)
    overlay = Setup("overlay", flags, env | {"VLLM_OVERLAY": "strict"})
    if on_host:  # The stand-in counts are defined at four steps a turn.
        overlay.env["VLLM_OVERLAY_STEPS"] = str(read_settings().steps or 4)
        return [stock, overlay]
    tuned = stock._replace(name="tuned").with_flags(
        "--async-scheduling-depth=4",
        "--compilation-config.cudagraph_mode=FULL",
        "--compilation-config.max_prefill_cudagraph_capture_tokens=2048",
        f"{_DECODE_GRAPHS}={max_rows}",
    )
    if _RUST in os.environ or not find_rust_binary():
        return [stock, tuned, overlay]
    return [
        stock,
        tuned._replace(env=tuned.env | {_RUST: rust}),
        overlay,
        overlay._replace(name=RUST_OVERLAY, env=overlay.env | {_RUST: rust}),
    ]


def new_results(model: str, flags: Sequence[str]) -> dict[str, Any]:
    versions = {n: importlib.metadata.version(n) for n in ("vllm", "vllm-overlay")}
    return {
        "format": FORMAT,
        "model": model,
        "flags": without_secrets(flags),
        "device": device_name(),
        "versions": versions,
        "servers": {},
    }


class Comparison:
    """One model and its workloads. Stock goes first, and sets any rates."""

    def __init__(
        self,
        launcher: Launcher,
        flags: Sequence[str],
        workloads: list[Workload],
        repeats: int | None,
        save: Callable[[], object],
        scale: Scale = FULL_SCALE,
        rust: str = "auto",
    ) -> None:
        """`save` is called after each measurement, so a later failure loses nothing."""
        if repeats is not None and repeats < 1:
            raise OverlayError("--repeats must be at least 1.")
        check_flags(flags, "--worker-extension-cls")
        flags = with_dotted_compilation_config(flags)
        self.on_host = read_settings().on_host
        self._launcher, self._save, self._scale = launcher, save, scale
        self.workloads, self.repeats = workloads, repeats or (1 if self.on_host else 3)
        max_rows = max(scale.min_rows, *(workload.num_rows for workload in workloads))
        # Without the patches, synthetic acceptance takes drafts that a grammar forbids.
        needs_patches = any(workload.has_grammar for workload in workloads) and any(
            "synthetic" in flag for flag in flags
        )
        setups = contenders(self.on_host, max_rows, rust, as_shipped=not needs_patches)
        self.setups = [setup.with_flags(*flags) for setup in setups]
        self.results = new_results(launcher.model, flags)

    def has_finished(self, name: str) -> bool:
        rows = self.results["servers"].get(name, {"workloads": {}})["workloads"]
        last = "counts" if self.on_host else "gpu_seconds_per_token"
        return all(last in rows.get(str(w), ()) for w in self._workloads_of(name))

    def _workloads_of(self, name: str) -> list[Workload]:
        """`LLM` has no front end to swap."""
        return [w for w in self.workloads if not w.is_offline or name != RUST_OVERLAY]

    def run_alone(self, setup: Setup) -> None:
        """Starts one server with the GPU to itself, and measures it."""
        entry: dict[str, Any] = {"workloads": {}}
        self.results["servers"][setup.name] = entry
        if not all(workload.is_offline for workload in self.workloads):
            with self._launcher.serve(setup) as server:
                with blaming(server.log):
                    entry |= server.start_up_figures()
                    self._drop_refused_schemas(server)
                self.measure({setup.name: server})
        if any(workload.is_offline for workload in self._workloads_of(setup.name)):
            with load(self._launcher, setup) as offline:
                self.measure({setup.name: offline})

    def measure(
        self,
        running: Running,
        finish_by: float = float("inf"),
        before_profiling: Callable[[], object] = lambda: None,
    ) -> None:
        """Times the servers in turn, a round of all workloads for each repeat.

        Rounds after the first are left out if they would end past `finish_by`.
        """
        with Client() as client:
            meters = [
                (name, Meter(client, vllm, w, self.on_host, self._scale.max_tokens))
                for w in self.workloads
                for name, vllm in running.items()
                if w.is_offline == isinstance(vllm, Offline)
            ]
            for round_ in range(1, self.repeats + 1):
                seconds = sum(self._time(name, meter) for name, meter in meters)
                needed = seconds * (1 + _PROFILE_ROUNDS)
                if round_ < self.repeats and time.monotonic() + needed > finish_by:
                    progress(f"There is time for {round_} of {self.repeats} repeats.")
                    break
            before_profiling()
            for name, meter in meters if not self.on_host else ():
                with self._measuring(name, meter, "profiling"):
                    meter.profile()

    def _time(self, name: str, meter: Meter) -> float:
        """Returns how long the timed run took."""
        key, runs = str(meter.workload), meter.row["runs"]
        if not runs:
            with self._measuring(name, meter, "warming up"):
                meter.warm_up(None if name == "stock" else self._rows("stock")[key])
        with self._measuring(name, meter, f"run {len(runs) + 1} of {self.repeats}"):
            meter.time()
            self._rows(name)[key] = meter.row
        return runs[-1]["seconds"]

    def _rows(self, name: str) -> dict[str, Any]:
        return self.results["servers"].setdefault(name, {"workloads": {}})["workloads"]

    @contextlib.contextmanager
    def _measuring(self, name: str, meter: Meter, stage: str) -> Iterator[None]:
        progress(f"{name}: {meter.workload}, {stage}")
        with blaming(meter.vllm.log):
            yield
        self._save()

    def _drop_refused_schemas(self, server: Server) -> None:
        if schemas := self.workloads[0].schemas:
            served = tuple(filter(functools.partial(_serves, server), schemas))
            if not served:
                raise OverlayError("vLLM refuses all of these schemas.")
            progress(f"vLLM takes {len(served)} of {len(schemas)} schemas")
            self.workloads = [w._replace(schemas=served) for w in self.workloads]


def _serves(server: Server, schema: str) -> bool:
    body = {"prompt": [16], "max_tokens": 1, "structured_outputs": {"json": schema}}
    try:
        server.request("/v1/completions", body)
    except HTTPError as error:
        if error.code != HTTPStatus.BAD_REQUEST:
            raise
        return False
    return True
