"""Sets the overlay's KV capacity and warm start-up time beside stock's.

Usage: python -m tests.null_gpu.costs [DEPLOYMENT...]
"""

import json
import os
import subprocess
import sys
import time
from typing import NamedTuple

from tests.null_gpu.build import CACHE, environment

# The model, the card, and whether it has EAGLE-3 drafts.
DEPLOYMENTS = {
    "qwen3-0.6b-h100": ("qwen3-0.6b", "h100", False),
    "qwen3-1.7b-eagle3-h100": ("qwen3-1.7b", "h100", True),
    "llama3-8b-l4": ("llama3-8b", "l4", False),
}


class Cost(NamedTuple):
    kv_blocks: int
    cpu_seconds: float
    graphs: int


def measure(deployment, mode):
    """Starts an engine with `vllm serve`'s defaults, and `VLLM_OVERLAY` at `mode`."""
    _, card, _ = DEPLOYMENTS[deployment]
    env = os.environ | environment(card, values=False)
    env |= {"VLLM_OVERLAY": mode, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    code = f"from tests.null_gpu.costs import _start; _start({deployment!r})"
    result = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return Cost(*json.loads(result.stdout.splitlines()[-1]))


def _start(deployment):
    from vllm import EngineArgs, LLMEngine
    from vllm.usage.usage_lib import UsageContext

    from tests.null_gpu.driver import counts
    from vllm_overlay.bench.models import write_model

    name, _, has_drafts = DEPLOYMENTS[deployment]
    before = time.process_time()
    model, head = write_model(name, CACHE / "models")
    writing = time.process_time() - before
    drafts = {"method": "eagle3", "model": str(head), "num_speculative_tokens": 3}
    arguments = EngineArgs(
        str(model),
        load_format="dummy",
        speculative_config=drafts if has_drafts else None,
    )
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    blocks = engine.vllm_config.cache_config.num_gpu_blocks
    cost = Cost(blocks, time.process_time() - writing, counts().graphs)
    print(json.dumps(cost), flush=True)
    os._exit(0)


if __name__ == "__main__":
    for name in sys.argv[1:] or DEPLOYMENTS:
        # The first of each fills the compile cache.
        runs = [[measure(name, mode) for mode in ("0", "strict")] for _ in range(3)]
        stock, overlay = (
            min(costs, key=lambda c: c.cpu_seconds) for costs in zip(*runs)
        )
        print(f"{name}, on the null GPU")
        for field, ours, theirs in zip(Cost._fields, overlay, stock):
            print(f"  {field}: {ours:.5g} / {theirs:.5g} = {ours / theirs:.3f}")
