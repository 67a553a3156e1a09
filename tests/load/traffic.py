"""Mixed traffic for a real server with a small KV cache."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.grammars import CONSTRAINTS
from tests.support.mixes import random_mix, random_prompt
from tests.support.serving import serve
from vllm_overlay.verify.cases import Case
from vllm_overlay.verify.traffic import read_counts, send

_FLAGS = [
    "--max-model-len=128",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=48",
    "--block-size=16",
    "--num-gpu-blocks-override=14",
    "--kv-cache-memory-bytes=8M",
    "--gpu-memory-utilization=0.05",
    "--served-model-name=tiny",
]
_ENV = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_MAX_NUM_BAD_WORDS": "6",
    "VLLM_OVERLAY_STEPS": "4",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}
_BAD = [
    {"temperature": -1},
    {"prompt": [5] * 200},
    {"prompt": [1 << 20]},
    {"prompt": []},
    {"logprobs": 1000},
    {"logit_bias": {1 << 20: 1}},
    {"allowed_token_ids": [1 << 20]},
    {"structured_outputs": {"regex": "(("}},
    {"structured_outputs": {"json": {"type": "no such type"}}},
]
# xgrammar lacks this, so its masks come from the scheduler, through the snapshots.
_OTHER_BACKEND = {"json": {"type": "integer", "multipleOf": 7}}


def start(model, *flags, **env):
    return serve(model, [*_FLAGS, *flags], _ENV | env)


def mixed_cases(seed, is_greedy=False):
    rng = random.Random(seed)
    plain = {"max_tokens": 30, "temperature": 0.8, "seed": seed}
    wanted = [(plain | {"max_tokens": 70, "ignore_eos": True}, False)]
    for job in random_mix(seed, 8):
        room = 128 - len(job.prompt)
        job.params["max_tokens"] = min(job.params["max_tokens"], room)
        wanted.append((job.params | {"prompt": job.prompt}, bool(job.abort_after)))
    for constraint in *rng.sample(CONSTRAINTS, 3), _OTHER_BACKEND:
        wanted.append((plain | {"structured_outputs": constraint}, rng.random() < 0.2))
    wanted += [(plain, True), *((plain | bad, False) for bad in rng.sample(_BAD, 3))]
    cases = []
    for index, (body, aborts) in enumerate(wanted):
        body = {"prompt": random_prompt(rng, 9), "return_token_ids": True} | body
        if is_greedy and body["temperature"] > 0:
            body |= {"temperature": 0, "n": 1}
        cases.append(Case(f"{seed}/{index}", body, aborts))
    return cases


@contextlib.contextmanager
def in_flight(server, cases):
    """Enters once tokens flow, and gives a future of the replies."""
    before = read_counts(server)["graph"]
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(send, server, cases)
        while read_counts(server)["graph"] < before + 4:
            assert not replies.done(), replies.result()
            time.sleep(0.02)
        yield replies
