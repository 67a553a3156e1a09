"""Seeded requests, with every feature of the fast path."""

import math
import random
from typing import Any, NamedTuple

from vllm_overlay.bench.workloads import TOKEN_IDS, Body

_RECORD = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "name": {"type": "string"}},
    "required": ["ok", "name"],
}
_ROUNDS = 2  # The second is greedy, so it can be compared under speculation.


class Case(NamedTuple):
    name: str
    body: Body  # for /v1/completions
    aborts: bool = False  # The client hangs up after the first chunk.

    @property
    def is_greedy(self) -> bool:
        return self.body["temperature"] == 0


def _features(rng: random.Random) -> dict[str, dict[str, Any]]:
    few = rng.sample(TOKEN_IDS, 6)
    return {
        "plain": {},
        "logprobs": {"logprobs": 5},
        "top-k": {"top_k": 7, "logprobs": 0},
        "top-p": {"top_p": 0.8},
        "min-p": {"min_p": 0.1, "logprobs": 0},
        "penalties": {"presence_penalty": 0.7, "frequency_penalty": 0.9, "logprobs": 0},
        "repetition-penalty": {"repetition_penalty": 1.6},
        "logit-bias": {"logit_bias": dict.fromkeys(few, 6), "logprobs": 1},
        "allowed-ids": {"allowed_token_ids": few, "logprobs": 0},
        "bad-words": {"bad_words": ["the", "a"]},
        "stop-ids": {"allowed_token_ids": few, "stop_token_ids": few[:1]},
        # The bias makes it stop as soon as it may.
        "min-tokens": {
            "logit_bias": {few[0]: 100},
            "stop_token_ids": few[:3],
            "min_tokens": 6,
        },
        "stop-string": {"stop": ["e ", "in", "\n"], "logprobs": 0},
        "forced-stop-string": {
            "structured_outputs": {"regex": "([0-4][a-e]){3}x([0-4][a-e]){12}"},
            "stop": ["x"],
        },
        "prompt-logprobs": {"prompt_logprobs": 0},
        "regex": {"structured_outputs": {"regex": "([0-4][a-e]){12}"}},
        "json": {"structured_outputs": {"json": _RECORD}, "logprobs": 0},
        "cached-prefix": {},
        "two-choices": {"n": 2, "temperature": 0.9, "logprobs": 0},
        # It would run to the model's longest length, so the client hangs up first.
        "abort": {"max_tokens": None, "ignore_eos": True},
    }


def make_cases() -> list[Case]:
    """Each fits in 112 tokens, or is aborted."""
    rng, cases = random.Random(0), []
    shared = rng.choices(TOKEN_IDS, k=64)  # a whole block
    for round_ in range(_ROUNDS):
        for name, feature in _features(rng).items():
            # Most outgrow their blocks, so a small cache must preempt.
            prompt = rng.choices(TOKEN_IDS, k=rng.choice([1, 47, 58, 63]))
            if name in ("cached-prefix", "top-p", "logprobs"):
                prompt = shared + prompt[: rng.choice([0, 1, 5])]
            temperature = 0 if round_ else rng.choice([0.7, 1, 1.4])
            body = _body(rng, prompt, rng.randint(8, 40), temperature)
            cases.append(Case(f"{name}-{round_ + 1}", body | feature, name == "abort"))
    return cases


def _body(
    rng: random.Random, prompt: list[int], max_tokens: int, temperature: float
) -> Body:
    return {
        "prompt": prompt,
        "max_tokens": max_tokens,
        "temperature": temperature,
        "seed": rng.randrange(1 << 30),
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,  # Two tokens can have the same text.
    }


def make_cache_hit(block_size: int) -> tuple[Case, Case]:
    """Sent after the first, the second finds its prefix in the cache."""
    rng = random.Random(1)
    shared = rng.choices(TOKEN_IDS, k=2 * block_size)  # EAGLE recomputes one block.
    first, second = (
        _body(rng, shared + rng.choices(TOKEN_IDS, k=5), max_tokens, 0)
        | {"logprobs": 0}
        for max_tokens in (1, 8)
    )
    return Case("cache-fill", first), Case("cache-hit", second)


def make_crowd(
    cache_tokens: int, block_size: int, max_model_len: int, is_greedy: bool
) -> list[Case]:
    """Requests whose prompts fit the cache together, and whose replies do not.

    Any one reply outgrows the free blocks, so one must be preempted whichever leads.
    They are as few as can be, so that a low --max-num-seqs still runs them together.
    """
    rng, growth = random.Random(2), 2 * block_size
    count = max(2, math.ceil(cache_tokens / max(max_model_len - growth, block_size)))
    # Half a block is left to each, and one whole block to vLLM.
    length = max((cache_tokens // block_size - 1) // count, 1) * block_size
    length -= block_size // 2
    # Penalties must be rebuilt from the tokens made before the preemption.
    more = {"ignore_eos": True, "frequency_penalty": 0.5, "logprobs": 0}
    max_tokens = max(min(growth, max_model_len - length), 1)
    return [
        Case(
            f"crowd-{index + 1}",
            _body(rng, rng.choices(TOKEN_IDS, k=length), max_tokens, 1 - is_greedy)
            | more,
        )
        for index in range(count)
    ]


def make_drafted() -> list[Case]:
    """Too few and short to be preempted, which would change their drafts.

    Sampled text shows more of a drafter's faults, since greedy text may only repeat.
    """
    rng = random.Random(3)
    return [
        Case(
            f"drafted-{index + 1}",
            _body(rng, rng.choices(TOKEN_IDS, k=9 + index), 32, temperature)
            | {"ignore_eos": True},
        )
        for index, temperature in enumerate([0, 0, 1.5, 1.5, 1.5, 1.5])
    ]
