"""Sets the overlay's KV capacity, warm start-up time and decode costs beside stock's.

Usage: python -m tests.null_gpu.costs [DEPLOYMENT...]
"""

import json
import os
import random
import subprocess
import sys
import time
from typing import NamedTuple

from tests.null_gpu.build import CACHE, environment
from vllm_overlay.bench.shipped import stock_environment

# The model, the card, and its kind of drafter.
DEPLOYMENTS = {
    "qwen3-0.6b-h100": ("qwen3-0.6b", "h100", None),
    "qwen3-1.7b-eagle3-h100": ("qwen3-1.7b", "h100", "eagle3"),
    "qwen3-0.6b-lora-h100": ("qwen3-0.6b", "h100", None),
    "qwen3-0.6b-a100": ("qwen3-0.6b", "a100", None),
    "qwen3-1.7b-eagle3-a100": ("qwen3-1.7b", "a100", "eagle3"),
    "llama3-8b-l4": ("llama3-8b", "l4", None),
    "qwen3.5-0.8b-h100": ("qwen3.5-0.8b", "h100", None),
    "qwen3.5-0.8b-mtp-h100": ("qwen3.5-0.8b", "h100", "mtp"),
    "qwen3.5-0.8b-images-h100": ("qwen3.5-0.8b", "h100", None),
    "qwen3-1.7b-dflash-h100": ("qwen3-1.7b", "h100", "dflash"),
}
NUM_DRAFTS, NUM_REQUESTS, STEPS_A_TURN, STEPS_MEASURED = 3, 256, 4, 64


class Cost(NamedTuple):
    kv_blocks: int
    cpu_seconds: float
    graphs: int
    launches_a_step: float
    cpu_us_a_token: float


def measure(deployment, mode):
    """Starts an engine with `vllm serve`'s defaults, and `VLLM_OVERLAY` at `mode`."""
    _, card, _ = DEPLOYMENTS[deployment]
    env = os.environ | environment(card, values=False)
    env |= {"VLLM_OVERLAY": mode, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    env["VLLM_OVERLAY_STEPS"] = str(STEPS_A_TURN)
    if mode == "0":
        env |= stock_environment(env)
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

    name, _, method = DEPLOYMENTS[deployment]
    before = time.process_time()
    model, head = write_model(name, CACHE / "models")
    writing = time.process_time() - before
    drafts = {
        "method": method,
        "model": str(head),
        "num_speculative_tokens": NUM_DRAFTS,
    }
    if method == "dflash":
        drafts |= _write_dflash_head(model)
    arguments = EngineArgs(
        str(model),
        load_format="dummy",
        speculative_config=drafts if method else None,
        **dict(enable_lora=True, max_loras=4) if "lora" in deployment else {},
    )
    engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
    blocks = engine.vllm_config.cache_config.num_gpu_blocks
    start_up = blocks, time.process_time() - writing, counts().graphs
    decode_len = engine.vllm_config.uniform_decode_query_len
    decode = _decode(engine, decode_len, has_images="images" in deployment)
    print(json.dumps(Cost(*start_up, *decode)), flush=True)
    os._exit(0)


def _write_dflash_head(model):
    """Five of the target's layers, and blocks of 16, as published ones have."""
    from transformers import Qwen3Config

    head = f"{model}-dflash"
    config = Qwen3Config.from_pretrained(model, architectures=["DFlashDraftModel"])
    config.num_hidden_layers, config.layer_types = 5, config.layer_types[:5]
    config.dflash_config = {"mask_token_id": 1, "target_layer_ids": [1, 7, 13, 19, 25]}
    config.save_pretrained(head)
    return {"model": head, "num_speculative_tokens": 15}


def _decode(engine, decode_len, has_images):
    """A full greedy batch, in the engine core alone. Every draft is accepted."""
    from vllm import SamplingParams

    from tests.media.prompts import image
    from tests.null_gpu.driver import counts

    rng, core = random.Random(0), engine.engine_core.engine_core
    cache = engine.vllm_config.cache_config
    # A small card has no room for them all. Each stays under five blocks.
    block_size, num_requests = (
        cache.block_size,
        min(NUM_REQUESTS, cache.num_gpu_blocks // 5),
    )
    params = SamplingParams(temperature=0, max_tokens=2000, ignore_eos=True)
    for index in range(num_requests):  # Some reach the end of a block in each turn.
        prompt = rng.choices(range(5000, 9000), k=16 + rng.randrange(block_size))
        prompt = image(index) if has_images else {"prompt_token_ids": prompt}
        engine.add_request(str(index), prompt, params)

    def run(num_steps):
        num_tokens = 0
        while num_tokens < num_steps * num_requests * decode_len:
            for each in engine.engine_core.get_output().outputs:
                num_tokens += len(each.new_token_ids)
        return num_tokens

    while core.scheduler.waiting:
        engine.engine_core.get_output()
    run(4 * STEPS_A_TURN)
    launches, seconds = counts().launches, time.process_time()
    num_tokens = run(STEPS_MEASURED)
    launches, seconds = counts().launches - launches, time.process_time() - seconds
    assert len(core.scheduler.running) == num_requests
    return launches * num_requests * decode_len / num_tokens, 1e6 * seconds / num_tokens


if __name__ == "__main__":
    for name in sys.argv[1:] or DEPLOYMENTS:
        # The first of each fills the compile cache, which also costs it KV blocks.
        runs = [[measure(name, mode) for mode in ("0", "strict")] for _ in range(3)]
        stock, overlay = (Cost(*map(min, *costs)) for costs in zip(*runs[1:]))
        print(f"{name}, on the null GPU")
        for field, ours, theirs in zip(Cost._fields, overlay, stock):
            print(f"  {field}: {ours:.5g} / {theirs:.5g} = {ours / theirs:.3f}")
