"""The models and workloads that the speed targets are stated for."""

import json
from pathlib import Path
from typing import NamedTuple

from vllm_overlay.bench.workloads import GPU_WORKLOADS, Workload, parse_workloads

_SPECULATION = {
    "method": "eagle3",
    "num_speculative_tokens": 3,
    # Random drafts would never be accepted.
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 2.5,
}
# The Rust front end takes a model for Qwen3-VL if its path has "qwen3" and "vl" in it.
_TEXT_ONLY = ("--language-model-only",)
_TOOLS = (*_TEXT_ONLY, "--enable-auto-tool-choice", "--tool-call-parser=hermes")


class Deployment(NamedTuple):
    model: str
    rows: dict[str, str]  # workloads, by what they are held to
    has_drafts: bool = False
    flags: tuple[str, ...] = _TEXT_ONLY

    def roles(self) -> dict[Workload, str]:
        rows = self.rows.items()
        return {each: role for role, names in rows for each in parse_workloads(names)}

    def write(self, folder: Path, cut_down: bool = False) -> tuple[str, list[str]]:
        """Writes the model into `folder`. Returns its path, and the flags it needs."""
        from vllm_overlay.bench.models import write_model

        model, head = write_model(self.model, folder, cut_down)
        flags = ["--load-format=peaked", *self.flags]
        if self.has_drafts:
            speculation = json.dumps(_SPECULATION | {"model": str(head)})
            flags.append(f"--speculative-config={speculation}")
        return str(model), flags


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
    "tools": Deployment(
        "qwen3-0.6b", {"tools": "greedy:64/chat,greedy:256/chat"}, flags=_TOOLS
    ),
    "qwen3.5-0.8b": Deployment(
        "qwen3.5-0.8b", {"hybrid": "greedy:64,greedy:256,chat:32,agent:32"}, flags=()
    ),
    # Likewise warm.
    "images": Deployment("qwen3.5-0.8b", {"images": "image:32"}, flags=()),
}
# The rows of each of these roles have a geometric mean of their own.
MEAN_ROLES = "suite", "tools", "hybrid", "images"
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


def count_rows(role: str) -> int:
    return sum([*each.roles().values()].count(role) for each in DEPLOYMENTS.values())
