"""The rows that the speed targets are stated for, run whole or a part at a time."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_overlay.bench.run import (
    GPU_WORKLOADS,
    Comparison,
    contenders,
    parse_workloads,
)
from vllm_overlay.bench.summary import draw_chart, print_summary
from vllm_overlay.errors import OverlayError
from vllm_overlay.series.files import replace_files
from vllm_overlay.settings import read_settings

FORMAT = 1  # of suite.json; see docs/benchmark.md
_SPECULATION = {
    "method": "eagle3",
    "num_speculative_tokens": 3,
    # Random drafts would never be accepted.
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 2.5,
}


class Deployment(NamedTuple):
    model: str
    rows: dict[str, str]  # workloads, by what they are held to
    has_drafts: bool = False


DEPLOYMENTS = {
    "qwen3-0.6b": Deployment("qwen3-0.6b", {"suite": GPU_WORKLOADS}),
    "qwen3-1.7b-eagle3": Deployment(
        "qwen3-1.7b", {"suite": "greedy:8,greedy:256,agent:32,json:64"}, True
    ),
    "llama3-8b": Deployment(
        "llama3-8b", {"suite": "json:256", "guard": "greedy:1,greedy:64,chat:32"}
    ),
    "llama3-8b-eagle3": Deployment("llama3-8b", {"guard": "greedy:8"}, True),
    # The first deployment again, so that it starts with a warm compile cache.
    "latency": Deployment("qwen3-0.6b", {"latency": "chat:32@70%,agent:32@70%"}),
}
# These run only when named.
EXTRAS = {
    "features": Deployment(
        "qwen3-0.6b", {"other": "logprobs:64,penalties:64,choices:16,long:16,odd:256"}
    ),
    "interfaces": Deployment(
        "qwen3-0.6b",
        {
            "other": "greedy:64/completions-whole,greedy:64/chat,"
            "greedy:64/chat-whole,greedy:64/generate"
        },
    ),
    "streams": Deployment("qwen3-0.6b", {"other": "greedy:100,greedy:1024"}),
    "moe": Deployment("qwen3-30b-a3b", {"other": "agent:32"}),
}


def run_suite(
    folder: Path, only: str | None, flags: Sequence[str], repeats: int | None
) -> None:
    """A part is one server of one deployment. Those in `folder` are not run again."""
    from vllm_overlay.bench.models import write_model

    on_host, known = read_settings().on_host, DEPLOYMENTS | EXTRAS
    servers = [contender.name for contender in contenders(on_host)]
    parts = _choose_parts(only, servers)
    folder.mkdir(parents=True, exist_ok=True)
    suite = _read(path := folder / "suite.json")

    def save() -> None:
        replace_files(folder, [(path, json.dumps(suite, indent=1).encode())])

    for name, server in parts:
        deployment = known[name]
        # A model's path keys vLLM's compile cache, so it stays the same between parts.
        model, head = write_model(deployment.model, folder / "models")
        own_flags = ["--load-format=peaked"]
        if deployment.has_drafts:
            speculation = json.dumps(_SPECULATION | {"model": str(head)})
            own_flags.append(f"--speculative-config={speculation}")
        roles = {
            workload: role
            for role, names in deployment.rows.items()
            for workload in parse_workloads(names)
        }
        comparison = Comparison(str(model), [*own_flags, *flags], [*roles], repeats)
        comparison.results["roles"] = {str(w): role for w, role in roles.items()}
        saved = suite["deployments"].setdefault(name, comparison.results)
        for key in "flags", "device", "versions":
            if saved[key] != comparison.results[key]:
                raise OverlayError(f"{path} is for other {key}. Name a new folder.")
        comparison.results = saved
        for contender in comparison.contenders:
            rows = saved["servers"].get(contender.name, {"workloads": ()})["workloads"]
            if contender.name in ("stock", server) and len(rows) < len(roles):
                comparison.run(contender, save)
    print_summary(suite, servers, _expected_rows())
    draw_chart(suite, servers, folder / "suite.svg")
    print(f"Saved {path} and suite.svg.")


def _choose_parts(only: str | None, servers: list[str]) -> list[tuple[str, str]]:
    parts, known = [], DEPLOYMENTS | EXTRAS
    for part in only.split(",") if only else DEPLOYMENTS:
        name, _, server = part.strip().partition("/")
        if name not in known or server not in ("", *servers):
            raise OverlayError(
                f"{part!r} is not a part. Write NAME or NAME/SERVER, where NAME is one "
                f"of {', '.join(known)}, and SERVER one of {', '.join(servers)}."
            )
        parts += [(name, each) for each in servers if server in ("", each)]
    return parts


def _expected_rows() -> int:
    names = (deployment.rows.get("suite") for deployment in DEPLOYMENTS.values())
    return sum(len(parse_workloads(each)) for each in names if each)


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": FORMAT, "deployments": {}}
    try:
        suite = json.loads(path.read_bytes())
    except ValueError as error:
        raise OverlayError(f"{path} is not JSON: {error}") from error
    if not isinstance(suite, dict) or suite.keys() != {"format", "deployments"}:
        raise OverlayError(f"{path} does not hold a suite. Name a new folder.")
    if suite["format"] != FORMAT:
        raise OverlayError(f"{path} is from a newer vllm-overlay. Upgrade to read it.")
    return suite
