"""One seeded set of requests, with every feature of the fast path."""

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
        "min-tokens": {
            "allowed_token_ids": few,
            "stop_token_ids": few[:3],
            "min_tokens": 6,
        },
        "stop-string": {"stop": ["e ", "in", "\n"], "logprobs": 0},
        "prompt-logprobs": {"prompt_logprobs": 0},
        "regex": {"structured_outputs": {"regex": "([0-4][a-e]){12}"}},
        "json": {"structured_outputs": {"json": _RECORD}, "logprobs": 0},
        "cached-prefix": {},
        "two-choices": {"n": 2, "temperature": 0.9, "logprobs": 0},
        "abort": {},
    }


def make_cases() -> list[Case]:
    """Each fits in 112 tokens."""
    rng, cases = random.Random(0), []
    shared = rng.choices(TOKEN_IDS, k=64)  # a whole block
    for round_ in range(_ROUNDS):
        for name, feature in _features(rng).items():
            # Most outgrow their blocks, so a small cache must preempt.
            prompt = rng.choices(TOKEN_IDS, k=rng.choice([1, 47, 58, 63]))
            if name in ("cached-prefix", "top-p", "logprobs"):
                prompt = shared + prompt[: rng.choice([0, 1, 5])]
            body = {
                "prompt": prompt,
                "max_tokens": rng.randint(8, 40),
                "temperature": 0 if round_ else rng.choice([0.7, 1, 1.4]),
                "seed": rng.randrange(1 << 30),
                "return_token_ids": True,
            }
            cases.append(Case(f"{name}-{round_ + 1}", body | feature, name == "abort"))
    return cases
