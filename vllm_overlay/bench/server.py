"""Runs real `vllm serve` processes on free local ports."""

import contextlib
import importlib.util
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import URLError

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_overlay.bench.logs import ServerError, last_line
from vllm_overlay.bench.waiting import Deadline, poll, progress

_HOST = "127.0.0.1"
_HEALTH_SECONDS, _STOP_SECONDS = 5, 20
_RUST_BINARY = "vllm-rs"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def find_rust_binary() -> Path | None:
    spec = importlib.util.find_spec("vllm")
    path = Path(spec.origin).with_name(_RUST_BINARY) if spec and spec.origin else None
    return path if path and path.exists() else None


def rust_front_ends(server: psutil.Process) -> list[psutil.Process]:
    return [child for child in server.children() if child.name() == _RUST_BINARY]


class Setup(NamedTuple):
    """What one server is started with. Its log takes its name."""

    name: str
    flags: list[str]
    env: dict[str, str]

    def with_flags(self, *flags: str) -> "Setup":
        return self._replace(flags=[*self.flags, *flags])


@dataclass
class Server:
    url: str
    log: Path
    process: psutil.Process
    deadline: Deadline
    launched_at: float
    engine_metrics: str | None  # the overlay's own URL, if the front end may be Rust
    startup_seconds: float = 0  # once it is ready

    def request(self, path: str, body: Any = None, seconds: float = 0) -> str:
        """GET, or POST if there is a body."""
        return self._fetch(self.url + path, body, seconds)

    def _fetch(self, url: str, body: Any = None, seconds: float = 0) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            url, data, {"Content-Type": "application/json"}
        )
        timeout = seconds or self.deadline.for_answer()
        with _direct.open(request, timeout=timeout) as response:
            return response.read().decode()

    def call_worker(self, method: str, *args: str) -> Any:
        """Rank 0's result. The server must run with VLLM_SERVER_DEV_MODE=1."""
        reply = self.request("/collective_rpc", {"method": method, "args": args})
        return json.loads(reply)["results"][0]

    def samples(self) -> list[Sample]:
        """What /metrics holds."""
        text = self.request("/metrics")
        if self.engine_metrics:
            with contextlib.suppress(URLError):  # Stock has none.
                text += self._fetch(self.engine_metrics)
        families = text_string_to_metric_families(text)
        return [sample for family in families for sample in family.samples]

    def cache_config(self) -> dict[str, str]:
        """The fields of vLLM's `CacheConfig`, as text."""
        name = "vllm:cache_config_info"
        return next(sample.labels for sample in self.samples() if sample.name == name)

    def start_up_figures(self) -> dict[str, Any]:
        return {
            "startup_seconds": self.startup_seconds,
            "kv_blocks": int(self.cache_config()["num_gpu_blocks"]),
            "front_end": "Rust" if rust_front_ends(self.process) else "Python",
        }


class Launcher(NamedTuple):
    """Starts servers for one model, and keeps their logs in one folder."""

    model: str
    logs: Path
    deadline: Deadline

    @contextlib.contextmanager
    def serve(self, setup: Setup) -> Iterator[Server]:
        with self.launch(setup) as [server]:
            wait_until_ready(server)
            yield server

    @contextlib.contextmanager
    def launch(self, *setups: Setup) -> Iterator[list[Server]]:
        """Starts them side by side, and does not wait for them."""
        servers: list[Server] = []
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: stop(*(server.process for server in servers)))
            for setup in setups:
                ports = [stack.enter_context(_reserved_port()) for _ in range(2)]
                servers.append(self._launch(setup, *ports))
            yield servers

    def _launch(self, setup: Setup, port: int, metrics_port: int) -> Server:
        env, metrics = setup.env, None
        if (os.environ | env).get("VLLM_USE_RUST_FRONTEND", "0") != "0":
            env = env | {"VLLM_OVERLAY_METRICS": f"{_HOST}:{metrics_port}"}
            metrics = f"http://{_HOST}:{metrics_port}/metrics"
        log, now = self.logs / f"{setup.name}.log", time.monotonic()
        progress(f"{setup.name}: starting, with its log in {log}")
        args = ["serve", self.model, *setup.flags, f"--host={_HOST}", f"--port={port}"]
        process = run_module("vllm.entrypoints.cli.main", args, env, log)
        return Server(
            f"http://{_HOST}:{port}", log, process, self.deadline, now, metrics
        )


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """A server can still listen on it, but the kernel gives it to no one else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_HOST, 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def serve(model: str, flags: Sequence[str], env: Mapping[str, str]) -> Iterator[Server]:
    """One server, whose log lasts as long as it does."""
    with tempfile.TemporaryDirectory(prefix="vllm-") as logs:
        launcher = Launcher(model, Path(logs), Deadline())
        with launcher.serve(Setup("server", [*flags], {**env})) as server:
            yield server


def run_module(
    module: str, args: Sequence[str], env: Mapping[str, str], log: Path
) -> psutil.Process:
    with log.open("wb") as file:
        return psutil.Popen(
            [sys.executable, "-m", module, *args],
            env={**os.environ, "PYTHONUNBUFFERED": "1", **env},
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )


def wait_until_ready(*servers: Server) -> None:
    """Fails as soon as one of them ends."""
    waiting, seconds = [*servers], servers[0].deadline.for_start()

    def describe() -> str:
        return f"{waiting[0].log.stem} is still starting: {last_line(waiting[0].log)}"

    for _ in poll(seconds, describe):
        for server in [*waiting]:
            name = server.log.stem
            if has_ended(server.process):
                raise ServerError(f"{name} did not start.", server.log)
            with contextlib.suppress(OSError):
                server.request("/health", seconds=min(seconds, _HEALTH_SECONDS))
                server.startup_seconds = time.monotonic() - server.launched_at
                progress(f"{name}: ready after {server.startup_seconds:.0f} s")
                waiting.remove(server)
        if not waiting:
            return
    log = waiting[0].log
    raise ServerError(f"{log.stem} was not ready in {seconds:.0f} s.", log)


def has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stop_with_children(process: psutil.Process) -> None:
    """For a process that does not pass the signal on to the engines that it started."""
    with contextlib.suppress(psutil.NoSuchProcess):
        stop(process, *process.children(recursive=True))


def stop(*processes: psutil.Process) -> None:
    """Waits for their children too: the next server needs the workers' GPU memory."""
    family = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            family += [process, *process.children(recursive=True)]
            process.terminate()
    for _ in poll(_STOP_SECONDS, lambda: "stopping"):
        if all(map(has_ended, family)):
            break
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
