"""Starts each server in turn, and sends each the same requests."""

import dataclasses
import functools
import importlib.metadata
import json
import re
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError

from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn

from vllm_overlay.bench.client import Client
from vllm_overlay.bench.grammar_wait import measure_grammar_wait
from vllm_overlay.bench.report import print_report
from vllm_overlay.bench.schemas import read_schemas
from vllm_overlay.bench.server import Server, serve
from vllm_overlay.bench.workloads import Workload
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings

FORMAT = 1  # of the saved results; see docs/benchmark.md
GPU_WORKLOADS = "greedy:1,greedy:64,greedy:256,chat:32,agent:32,json:64,json:256"
HOST_WORKLOADS = "greedy:256"
# The emulator is slow, so requests are cut short. Times need more turns than counts.
_HOST_COUNTED_TOKENS, _HOST_TIMED_TOKENS = 20, 80
_GPU_FLAGS = ["--worker-extension-cls=vllm_overlay.bench.gpu_probe.GpuProbe"]
_HOST_FLAGS = [
    "--compilation-config.max_decode_cudagraph_capture_requests=256",
    # Only the emulator's time depends on these, and it is left out of every count.
    "--load-format=dummy",
    '--hf-overrides={"num_hidden_layers":2,"vocab_size":512,"pad_token_id":null}',
]
_OWN_FLAGS = ("--host", "--port", "--uds", "--api-key", "--worker-extension-cls")


class Contender(NamedTuple):
    name: str
    flags: list[str]
    env: dict[str, str]


def _contenders(on_host: bool, steps: int | None) -> list[Contender]:
    stock = Contender("stock", [], {"VLLM_OVERLAY": "0"})
    overlay = Contender("overlay", [], {"VLLM_OVERLAY": "strict"})
    if on_host:  # The stand-in counts are defined at four steps a turn.
        overlay.env["VLLM_OVERLAY_STEPS"] = str(steps or 4)
        return [stock, overlay]
    tuning = [
        "--async-scheduling-depth=4",
        "--compilation-config.cudagraph_mode=FULL",
        "--compilation-config.max_prefill_cudagraph_capture_tokens=2048",
        "--compilation-config.max_decode_cudagraph_capture_requests=256",
    ]
    return [stock, stock._replace(name="tuned", flags=tuning), overlay]


def run_benchmark(
    model: str,
    flags: Sequence[str],
    workload_names: str | None,
    repeats: int | None,
    json_path: Path | None,
    schemas_path: Path | None,
) -> None:
    settings = read_settings()
    on_host = settings.on_host
    names = workload_names or (HOST_WORKLOADS if on_host else GPU_WORKLOADS)
    workloads = list(dict.fromkeys(map(Workload.parse, names.split(","))))
    if schemas_path:
        if not any(workload.has_grammar for workload in workloads):
            raise OverlayError("--schemas needs a json workload, such as json:64.")
        schemas = tuple(map(json.dumps, read_schemas(schemas_path)))
        workloads = [workload._replace(schemas=schemas) for workload in workloads]
    if repeats is None:
        repeats = 1 if on_host else 3
    _check_options(flags, repeats, json_path)
    flags = _with_dotted_compilation_config(flags)

    results: dict[str, Any] = {
        "format": FORMAT,
        "model": model,
        "flags": _without_secrets(flags),
        "device": "host" if on_host else _gpu_name(),
        "versions": {
            n: importlib.metadata.version(n) for n in ("vllm", "vllm-overlay")
        },
        "schemas": schemas_path and schemas_path.name,
        "servers": {},
    }
    common = ["--max-num-seqs=256", "--disable-uvicorn-access-log"]
    common += _HOST_FLAGS if on_host else _GPU_FLAGS
    measure = _measure_host if on_host else _measure_gpu
    contenders = _contenders(on_host, settings.steps)
    columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()

    with (
        Client() as client,
        Progress(*columns, console=Console(stderr=True)) as progress,
    ):
        if on_host:  # In another process, since it imports vLLM's runner.
            results["grammar_wait"] = {
                str(w): client.submit(
                    measure_grammar_wait, model, w.requests(0)
                ).result()
                for w in workloads
                if w.has_grammar
            }
        task = progress.add_task("", total=len(contenders) * (len(workloads) + 1))
        for name, own_flags, env in contenders:
            progress.update(task, description=f"{name}: starting")
            env = env | {"VLLM_SERVER_DEV_MODE": "1"}
            with serve(model, [*common, *own_flags, *flags], env) as server:
                progress.console.print(
                    f"{name}: ready in {server.startup_seconds:.0f} s"
                )
                rows: dict[str, Any] = {}
                results["servers"][name] = {
                    "startup_seconds": server.startup_seconds,
                    "workloads": rows,
                }
                if schemas_path and name == "stock":
                    served = tuple(filter(functools.partial(_serves, server), schemas))
                    if not served:
                        raise OverlayError(
                            f"vLLM refuses all schemas in {schemas_path}."
                        )
                    progress.console.print(
                        f"vLLM takes {len(served)} of {len(schemas)} schemas"
                    )
                    workloads = [w._replace(schemas=served) for w in workloads]
                for workload in workloads:
                    progress.update(task, description=f"{name}: {workload}", advance=1)
                    rows[str(workload)] = measure(client, server, workload, repeats)
                    if json_path:  # Saved as it goes, so a later failure loses nothing.
                        json_path.write_text(json.dumps(results, indent=1))
            progress.advance(task)
    print_report(results)


def _serves(server: Server, schema: str) -> bool:
    body = {"prompt": [16], "max_tokens": 1, "structured_outputs": {"json": schema}}
    try:
        server.request("/v1/completions", body)
    except HTTPError as error:
        if error.code != HTTPStatus.BAD_REQUEST:
            raise
        return False
    return True


def _measure_gpu(
    client: Client, server: Server, workload: Workload, repeats: int
) -> Any:
    def run(seed: int) -> Any:
        sample = client.measure(
            server.url, workload.requests(seed), workload.concurrency
        )
        return dataclasses.asdict(sample)

    run(-1)  # Warms up, and caches the shared prefix.
    runs = [run(seed) for seed in range(repeats)]
    # The profiler slows the host, so it has a pass of its own.
    server.call_worker("start_gpu_probe")
    tokens = run(repeats)["tokens"]
    busy_seconds = server.call_worker("stop_gpu_probe")["busy_seconds"]
    return {"runs": runs, "gpu_seconds_per_token": busy_seconds / tokens}


def _measure_host(
    client: Client, server: Server, workload: Workload, repeats: int
) -> Any:
    def run(mode: str, seed: int, max_tokens: int) -> Any:
        server.call_worker("start_meter", mode)
        client.measure(
            server.url, workload.requests(seed, max_tokens), workload.concurrency
        )
        return server.call_worker("stop_meter")

    counts = run("count", -1, _HOST_COUNTED_TOKENS)
    return {
        "counts": counts,
        "timings": [run("time", s, _HOST_TIMED_TOKENS) for s in range(repeats)],
    }


def _check_options(flags: Sequence[str], repeats: int, json_path: Path | None) -> None:
    if repeats < 1:
        raise OverlayError("--repeats must be at least 1.")
    for flag in flags:
        if (name := _flag_name(flag)) in _OWN_FLAGS:
            raise OverlayError(
                f"The benchmark runs private servers, so leave out {name}."
            )
    if json_path and (json_path.is_dir() or not json_path.parent.is_dir()):
        raise OverlayError(
            f"--json needs a file in a folder that exists, not {json_path}."
        )


def _flag_name(flag: str) -> str:
    return flag.partition("=")[0].replace("_", "-")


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


def _without_secrets(flags: Sequence[str]) -> list[str]:
    names = list(map(_flag_name, flags))
    return [
        flag
        for flag, name, previous in zip(flags, names, ["", *flags])
        if name != "--hf-token" and previous.replace("_", "-") != "--hf-token"
    ]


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
