"""The benchmark of one model: each server in turn, with the GPU to itself."""

import json
from collections.abc import Sequence
from pathlib import Path

from vllm_overlay.bench.client import Client
from vllm_overlay.bench.comparison import Comparison
from vllm_overlay.bench.report import print_report
from vllm_overlay.bench.schemas import read_schemas
from vllm_overlay.bench.server import Launcher
from vllm_overlay.bench.workloads import GPU_WORKLOADS, Workload, parse_workloads
from vllm_overlay.errors import OverlayError
from vllm_overlay.settings import read_settings

HOST_WORKLOADS = "greedy:256"
# Only the emulator's time depends on these, and it is left out of every count.
_CUT_DOWN = [
    "--load-format=dummy",
    '--hf-overrides={"num_hidden_layers":2,"vocab_size":512,"pad_token_id":null}',
]


def run_benchmark(
    launcher: Launcher,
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

    def save() -> None:
        if json_path:
            json_path.write_text(json.dumps(results, indent=1))

    flags = [*_CUT_DOWN * on_host, *flags]
    comparison = Comparison(launcher, flags, workloads, repeats, save)
    results = comparison.results
    results["schemas"] = schemas_path and schemas_path.name
    if on_host:
        results["grammar_wait"] = {
            str(workload): _time_grammar(launcher, workload)
            for workload in workloads
            if workload.has_grammar and workload.interface == "completions"
        }
    for setup in comparison.setups:
        comparison.run_alone(setup)
    print_report(results)


def _time_grammar(launcher: Launcher, workload: Workload) -> dict[str, list[float]]:
    from vllm_overlay.bench.grammar_wait import measure_grammar_wait

    args = launcher.model, workload.requests(0), launcher.deadline.for_answer()
    with Client() as pool:  # In another process, since it imports vLLM's runner.
        return pool.submit(measure_grammar_wait, *args).result()
