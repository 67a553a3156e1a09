"""Seeded random mixes of requests, with every feature of the fast path."""

import random

from tests.support.engine import MAX_MODEL_LEN, Job
from tests.support.models import EOS, VOCAB_SIZE

TOKENS = range(5, VOCAB_SIZE)  # Past the special ones.
LETTERS = "etaoinshr"


def random_prompt(rng, length):
    return rng.choices(TOKENS, k=length)


def random_params(rng):
    params = dict(
        max_tokens=rng.randint(1, 40),
        temperature=rng.choice([0, 0.7, 1, 1.6]),
        seed=rng.randrange(1 << 40),
    )
    few = rng.sample(TOKENS, 6)
    features = [
        dict(top_k=rng.randint(1, 20)),
        dict(top_p=rng.uniform(0.3, 0.95)),
        dict(min_p=rng.uniform(0.01, 0.3)),
        dict(presence_penalty=rng.uniform(-2, 2), frequency_penalty=rng.uniform(-1, 2)),
        dict(repetition_penalty=rng.uniform(0.6, 2)),
        dict(logit_bias={token: rng.uniform(2, 8) for token in few}),
        dict(allowed_token_ids=few),
        dict(
            bad_words=["th", "eta", "t"], logit_bias=dict.fromkeys(range(275, 320), 3.0)
        ),
        dict(min_tokens=rng.randint(1, params["max_tokens"]), logit_bias={0: 9.0}),
        dict(logprobs=rng.choice([0, 1, 5, 20])),
        dict(prompt_logprobs=1),
        dict(n=2, temperature=1.2),
        dict(stop_token_ids=few[:3], logit_bias=dict.fromkeys(few[:3], 4.0)),
        dict(stop_token_ids=rng.sample(TOKENS, 40)),
        dict(
            stop=["".join(rng.choices(LETTERS, k=2)) for _ in range(3)]
            + [rng.choice("pyw")],
            include_stop_str_in_output=rng.random() < 0.5,
        ),
        dict(logit_bias={0: 5.0}, ignore_eos=rng.random() < 0.3),
    ]
    for feature in rng.sample(features, rng.choice([0, 1, 1, 2, 3])):
        params |= feature
    return params


def random_mix(seed, num_jobs=12):
    rng = random.Random(seed)
    shared = random_prompt(rng, 48)
    jobs = []
    for _ in range(num_jobs):
        prompt = rng.choice(
            [
                random_prompt(rng, rng.randint(1, 20)),
                random_prompt(rng, rng.randint(1, 20)),
                shared[: rng.choice([16, 17, 32, 48])]
                + random_prompt(rng, rng.randint(0, 3)),
                random_prompt(rng, MAX_MODEL_LEN - rng.randint(1, 12)),
            ]
        )
        params = random_params(rng)
        aborts = rng.random() < 0.15 and "n" not in params
        jobs.append(
            Job(
                prompt, params, rng.randrange(12), rng.randint(1, 9) if aborts else None
            )
        )
    return jobs


def sparse_mix(seed):
    """A few short lives, beside prompts that take several steps.

    So turns often hold nothing but rows that have stopped, and prompts that go on.
    """
    rng = random.Random(seed)
    jobs = []
    for _ in range(rng.randint(3, 6)):
        params = random_params(rng) | {"logprobs": rng.choice([None, 0, 2])}
        params |= {"logit_bias": {EOS: rng.uniform(5, 12)}, "ignore_eos": False}
        prompt = random_prompt(rng, rng.choice([1, 3, 10, 40, 70, 100]))
        jobs.append(Job(prompt, params, rng.randrange(12)))
    return jobs


def greedy(prompt, max_tokens, arrives=0, **params):
    return Job(
        prompt,
        dict(temperature=0, max_tokens=max_tokens, ignore_eos=True) | params,
        arrives,
    )
