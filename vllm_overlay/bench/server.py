"""Runs a real `vllm serve` on a free local port."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_overlay.errors import OverlayError

_HOST = "127.0.0.1"
_OWN_FLAGS = ("--host", "--port", "--uds", "--api-key")
_EXCEPTION = re.compile(r"(^|[])] )[\w.]+Error(: |$)")  # after any log prefix
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    process: psutil.Popen
    startup_seconds: float = 0

    def request(self, path: str, body: Any = None) -> str:
        """GET, or POST if there is a body."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with _direct.open(request) as response:
            return response.read().decode()

    def call_worker(self, method: str, *args: str) -> Any:
        """Rank 0's result. The server must run with VLLM_SERVER_DEV_MODE=1."""
        reply = self.request("/collective_rpc", {"method": method, "args": args})
        return json.loads(reply)["results"][0]

    def samples(self) -> list[Sample]:
        """What /metrics holds."""
        families = text_string_to_metric_families(self.request("/metrics"))
        return [sample for family in families for sample in family.samples]


def check_flags(flags: Sequence[str], *also_own: str) -> None:
    for flag in flags:
        if (name := _flag_name(flag)) in _OWN_FLAGS + also_own:
            raise OverlayError(
                f"This command runs private servers, so leave out {name}."
            )


def without_secrets(flags: Sequence[str]) -> list[str]:
    names = list(map(_flag_name, flags))
    return [
        flag
        for flag, name, previous in zip(flags, names, ["", *flags])
        if name != "--hf-token" and previous.replace("_", "-") != "--hf-token"
    ]


def _flag_name(flag: str) -> str:
    return flag.partition("=")[0].replace("_", "-")


@contextlib.contextmanager
def serve(model: str, flags: Sequence[str], env: Mapping[str, str]) -> Iterator[Server]:
    with socket.create_server((_HOST, 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        model,
        *flags,
    ]
    with tempfile.NamedTemporaryFile(prefix="vllm-", suffix=".log") as log:
        start = time.monotonic()
        process = psutil.Popen(
            [*command, "--host", _HOST, "--port", str(port)],
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            server = Server(f"http://{_HOST}:{port}", Path(log.name), process)
            while not _is_ready(server):
                if process.poll() is not None:
                    raise failure("The server did not start:", log.name)
                time.sleep(0.2)
            yield replace(server, startup_seconds=time.monotonic() - start)
        finally:
            stop(process)


def failure(message: str, log: str) -> OverlayError:
    """The log's end is the API server giving up. The cause is its first error."""
    lines = Path(log).read_text(errors="replace").splitlines()
    errors = (at for at, line in enumerate(lines) if _EXCEPTION.search(line))
    end = next(errors, len(lines)) + 4
    return OverlayError("\n".join([message, *lines[max(end - 40, 0) : end]]))


def _is_ready(server: Server) -> bool:
    try:
        server.request("/health")
    except OSError:
        return False
    return True


def stop(process: psutil.Process) -> None:
    """Waits for the workers too: the next server needs their GPU memory."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=20)[1]:
            survivor.kill()
