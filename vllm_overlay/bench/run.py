"""Starts each server in turn, and sends each the same requests."""

import functools
import importlib.metadata
import json
import re
from collections.abc import Callable, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError

from rich.console import Console

from vllm_overlay.bench.client import Client
from vllm_overlay.bench.grammar_wait import measure_grammar_wait
from vllm_overlay.bench.measure import Meter
from vllm_overlay.bench.offline import Offline, load
from vllm_overlay.bench.report import print_report
from vllm_overlay.bench.schemas import read_schemas
from vllm_overlay.bench.server import Server, check_flags, serve, without_secrets
from vllm_overlay.bench.workloads import Workload
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings

FORMAT = 1  # of the saved results; see docs/benchmark.md
GPU_WORKLOADS = "greedy:1,greedy:64,greedy:256,chat:32,agent:32,json:64,json:256"
HOST_WORKLOADS = "greedy:256"
_DECODE_GRAPHS = "--compilation-config.max_decode_cudagraph_capture_requests"
# Only the emulator's time depends on these, and it is left out of every count.
_CUT_DOWN = [
    "--load-format=dummy",
    '--hf-overrides={"num_hidden_layers":2,"vocab_size":512,"pad_token_id":null}',
]

_progress = Console(stderr=True, markup=False, highlight=False, log_path=False).log


class Contender(NamedTuple):
    name: str
    flags: list[str]
    env: dict[str, str]


def contenders(on_host: bool, max_rows: int = 256) -> list[Contender]:
    flags = [
        f"--max-num-seqs={max_rows}",
        "--disable-uvicorn-access-log",
        "--worker-extension-cls=vllm_overlay.bench.gpu_probe.GpuProbe",
        *[f"{_DECODE_GRAPHS}={max_rows}"] * on_host,
    ]
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    stock = Contender("stock", flags, env | {"VLLM_OVERLAY": "0"})
    overlay = Contender("overlay", flags, env | {"VLLM_OVERLAY": "strict"})
    if on_host:  # The stand-in counts are defined at four steps a turn.
        overlay.env["VLLM_OVERLAY_STEPS"] = str(read_settings().steps or 4)
        return [stock, overlay]
    tuning = [
        "--async-scheduling-depth=4",
        "--compilation-config.cudagraph_mode=FULL",
        "--compilation-config.max_prefill_cudagraph_capture_tokens=2048",
        f"{_DECODE_GRAPHS}={max_rows}",
    ]
    return [stock, stock._replace(name="tuned", flags=flags + tuning), overlay]


class Comparison:
    """One model and its workloads. Stock goes first, and sets any rates."""

    def __init__(
        self,
        model: str,
        flags: Sequence[str],
        workloads: list[Workload],
        repeats: int | None,
    ) -> None:
        if repeats is not None and repeats < 1:
            raise OverlayError("--repeats must be at least 1.")
        check_flags(flags, "--worker-extension-cls")
        self.on_host = read_settings().on_host
        self.model, self.flags = model, _with_dotted_compilation_config(flags)
        self.workloads, self.repeats = workloads, repeats or (1 if self.on_host else 3)
        max_rows = max(256, *(workload.num_rows for workload in workloads))
        self.contenders = contenders(self.on_host, max_rows)
        self.results: dict[str, Any] = {
            "format": FORMAT,
            "model": model,
            "flags": without_secrets(self.flags),
            "device": "host" if self.on_host else _gpu_name(),
            "versions": {
                n: importlib.metadata.version(n) for n in ("vllm", "vllm-overlay")
            },
            "servers": {},
        }

    def run(self, contender: Contender, save: Callable[[], object]) -> None:
        """It saves after each workload, so a later failure loses nothing."""
        name, env = contender.name, contender.env
        flags = [*contender.flags, *self.flags]
        entry: dict[str, Any] = {"workloads": {}}
        self.results["servers"][name] = entry
        if not all(workload.is_offline for workload in self.workloads):
            _progress(f"{name}: starting")
            with serve(self.model, flags, env) as server:
                entry["startup_seconds"] = server.startup_seconds
                entry["kv_blocks"] = _kv_blocks(server)
                self._drop_refused_schemas(server)
                self._measure(name, server, save)
        if any(workload.is_offline for workload in self.workloads):
            _progress(f"{name}: loading LLM()")
            with load(self.model, flags, env) as offline:
                self._measure(name, offline, save)

    def _measure(
        self, name: str, vllm: Server | Offline, save: Callable[[], object]
    ) -> None:
        rows, stocks = (
            self.results["servers"][n]["workloads"] for n in (name, "stock")
        )
        with Client() as client:
            for workload in self.workloads:
                if workload.is_offline == isinstance(vllm, Offline):
                    _progress(f"{name}: {workload}")
                    meter, key = (
                        Meter(client, vllm, workload, self.on_host),
                        str(workload),
                    )
                    rows[key] = meter.measure(self.repeats, stocks.get(key))
                    save()

    def _drop_refused_schemas(self, server: Server) -> None:
        if schemas := self.workloads[0].schemas:
            served = tuple(filter(functools.partial(_serves, server), schemas))
            if not served:
                raise OverlayError("vLLM refuses all of these schemas.")
            _progress(f"vLLM takes {len(served)} of {len(schemas)} schemas")
            self.workloads = [w._replace(schemas=served) for w in self.workloads]


def parse_workloads(names: str) -> list[Workload]:
    return list(dict.fromkeys(map(Workload.parse, names.split(","))))


def run_benchmark(
    model: str,
    flags: Sequence[str],
    workload_names: str | None,
    repeats: int | None,
    json_path: Path | None,
    schemas_path: Path | None,
) -> None:
    on_host = read_settings().on_host
    default = HOST_WORKLOADS if on_host else GPU_WORKLOADS
    workloads = parse_workloads(workload_names or default)
    if schemas_path:
        if not any(workload.has_grammar for workload in workloads):
            raise OverlayError("--schemas needs a json workload, such as json:64.")
        schemas = tuple(map(json.dumps, read_schemas(schemas_path)))
        workloads = [workload._replace(schemas=schemas) for workload in workloads]
    if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
        raise OverlayError(
            f"--json needs a file in a folder that exists, not {json_path}."
        )
    comparison = Comparison(model, [*_CUT_DOWN * on_host, *flags], workloads, repeats)
    results = comparison.results
    results["schemas"] = schemas_path and schemas_path.name
    if on_host:
        with Client() as pool:  # In another process, since it imports vLLM's runner.
            results["grammar_wait"] = {
                str(w): pool.submit(measure_grammar_wait, model, w.requests(0)).result()
                for w in workloads
                if w.has_grammar and w.interface == "completions"
            }
    for contender in comparison.contenders:
        comparison.run(
            contender,
            lambda: json_path and json_path.write_text(json.dumps(results, indent=1)),
        )
    print_report(results)


def _kv_blocks(server: Server) -> int:
    config = next(s for s in server.samples() if s.name == "vllm:cache_config_info")
    return int(config.labels["num_gpu_blocks"])


def _serves(server: Server, schema: str) -> bool:
    body = {"prompt": [16], "max_tokens": 1, "structured_outputs": {"json": schema}}
    try:
        server.request("/v1/completions", body)
    except HTTPError as error:
        if error.code != HTTPStatus.BAD_REQUEST:
            raise
        return False
    return True


def _with_dotted_compilation_config(flags: Sequence[str]) -> list[str]:
    """vLLM merges a user's settings with ours only if both are spelled this way."""
    prefix, remaining, result = "--compilation-config", iter(flags), []
    for flag in remaining:
        flag = re.sub(r"^(-cc|--compilation_config)\b", prefix, flag)
        name, _, value = flag.partition("=")
        if name != prefix:
            result.append(flag)
            continue
        try:
            settings = json.loads(value or next(remaining, "")).items()
        except (AttributeError, ValueError) as error:
            raise OverlayError(f"{prefix} needs a JSON object: {error}") from error
        result += [f"{prefix}.{key}={json.dumps(item)}" for key, item in settings]
    return result


def _gpu_name() -> str:
    import torch

    if not torch.cuda.device_count():
        raise OverlayError(
            "No GPU is visible. Set VLLM_OVERLAY_DEVICE=host to count launches and "
            "host time on the host platform."
        )
    from vllm.platforms import current_platform

    # Through NVML, so it holds no GPU memory.
    return current_platform.get_device_name()
