"""Runs a real `vllm serve` on a free local port."""

import contextlib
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
from typing import Any

import psutil

from vllm_overlay.errors import OverlayError

_HOST = "127.0.0.1"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    log: Path
    startup_seconds: float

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
            server = Server(f"http://{_HOST}:{port}", Path(log.name), 0)
            while not _is_ready(server):
                if process.poll() is not None:
                    tail = server.log.read_text(errors="replace").splitlines()[-60:]
                    raise OverlayError("\n".join(["The server did not start:", *tail]))
                time.sleep(0.2)
            yield Server(server.url, server.log, time.monotonic() - start)
        finally:
            _stop(process)


def _is_ready(server: Server) -> bool:
    try:
        server.request("/health")
    except OSError:
        return False
    return True


def _stop(process: psutil.Popen) -> None:
    """Waits for the workers too: the next server needs their GPU memory."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        for survivor in psutil.wait_procs(family, timeout=20)[1]:
            survivor.kill()
